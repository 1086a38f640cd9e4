"""Facts about a graph that passes, the segmenter and schedulers share. Nothing here changes it."""
