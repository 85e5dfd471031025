"""The stages of a run that distils: each teacher goes through the schedule, and then the student.

teacher 1 | teacher 2 | teacher 3 | student
0         0.2         0.4         0.6                 1    progress, with three teachers
"""

from typing import NamedTuple

from shoestring.settings.schema import ScheduleSettings

STUDENT_SHARES = 2  # of the budget, for each teacher's one
STUDENT_FLOPS = 4 / 3  # times an ordinary update's, since a teacher makes a forward pass


class Stage(NamedTuple):
    """The part of a run in which one teacher, or the student, is trained."""

    number: int  # from 0
    progress: float  # within the stage
    is_student: bool


def stage_at(schedule: ScheduleSettings, progress: float) -> Stage:
    """Return the stage that a run is in. Without teachers there is only one."""
    teachers = schedule.teachers
    if not teachers:
        return Stage(0, progress, is_student=False)
    shares = progress / teacher_share(teachers)
    if shares >= teachers:
        return Stage(teachers, (shares - teachers) / STUDENT_SHARES, is_student=True)
    return Stage(int(shares), shares % 1, is_student=False)


def teacher_share(teachers: int) -> float:
    """Return the share of the budget that each teacher gets, or the only model."""
    if not teachers:
        return 1.0
    return 1 / (teachers + STUDENT_SHARES)
