"""The node: the hook, and an operator's commands. node.py is the place to start."""
