"""The entry point. It imports nothing until it has a handler for Ctrl-C."""


def main() -> None:
    """Run the command line, and exit with its status."""
    early_signals: list[int] = []
    try:
        import signal

        signal.signal(signal.SIGINT, lambda number, _: early_signals.append(number))
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    from shoestring.cli.program import run_as_process

    raise SystemExit(run_as_process(early_signals))
