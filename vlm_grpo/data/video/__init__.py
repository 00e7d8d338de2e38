"""Videos, from files or lists of frames, sampled by time. The manual is docs/models.md."""

from vlm_grpo.data.video.lazy import Video as Video
from vlm_grpo.data.video_sampling import VideoSampling as VideoSampling
