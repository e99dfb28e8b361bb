"""Speed and memory, beside the peers. See docs/speed.md."""
