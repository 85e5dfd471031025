"""See `contents`."""

from shoestring.hub.contents import SENTENCE_FILES as SENTENCE_FILES
