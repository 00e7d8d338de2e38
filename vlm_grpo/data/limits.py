"""Bounds on one row. They lie far above real data, and keep a damaged file from taking the machine's memory."""

MAX_IMAGE_PIXELS = 150_000_000
MAX_ROW_PIXELS = 500_000_000
MAX_ROW_IMAGES = 256
MAX_ROW_BYTES = 128 * 2**20  # as stored, embedded images included
MAX_TEXT_CHARACTERS = 2_000_000  # of the prompt and the answers together
MAX_DEPTH = 32  # lists and objects inside one another; Arrow stores no more than 64
MAX_WORKBOOK_BYTES = 64 * 2**20  # unpacked; a workbook is read whole

MAX_ROW_VIDEOS = 16
MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_VIDEO_SECONDS = 24 * 3600
MAX_KEYFRAME_GAP = 10_000  # frames, which may all have to be decoded to reach one
MAX_LISTED_FRAMES = 100_000
MAX_SAMPLED_FRAMES = 2048

ROW_TOO_LARGE = (
    f"is over the limit of {MAX_ROW_BYTES // 2**20} MiB per row. Look for a missing line break or closing quote, "
    "or keep large images in files of their own."
)
ROW_TOO_DEEP = f"has lists or objects nested over {MAX_DEPTH} deep. Flatten them, or store them as text."
