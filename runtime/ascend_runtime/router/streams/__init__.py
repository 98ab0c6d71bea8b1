"""Keep enough of a stream to resume it on another engine."""
