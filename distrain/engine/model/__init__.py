"""The user's task as the engine holds it: its buffers, plain attributes and train or eval modes."""
