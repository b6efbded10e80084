"""Pictures, video and audio. A run on text alone loads only `store`."""
