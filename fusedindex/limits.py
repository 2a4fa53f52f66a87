"""The documented limits. Exceeding one raises `LimitError`; docs/limits.md gives the reasons."""

MAX_BITS = 4096
MAX_FEATURES = 256
MAX_DIMENSIONS = 1 << 24  # columns of one feature
MAX_ID_LENGTH = 1 << 16  # characters
MAX_COLUMNS = 1024  # metadata columns
MAX_PIXELS = 128_000_000  # of one decoded image
MAX_FRAME_PIXELS = 4_000_000_000  # of all the frames or pages of one file
MAX_RECORD_BYTES = 1 << 20  # of one record's text
MAX_LINKS = 20_000_000  # in one result
MAX_CONFLICTING_GROUPS = 1000  # into which other rules divide one match_on value
MAX_HITS = 100_000_000  # in one result
MAX_SEGMENT_ITEMS = (1 << 31) - 1
MAX_MANIFEST_BYTES = 1 << 24  # includes the notes, the column names and the list of segments
MAX_SENT_BYTES = 1 << 28  # of in-memory features that a client sends to a cluster
