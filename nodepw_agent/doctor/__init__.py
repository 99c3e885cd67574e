"""`doctor`: why a node is not joining, from its files and from logs. It asks no server.

signatures.py  the table: what programs log, and the cause that each wording shows
read.py        turns a log into clues, by that table
node.py        gets clues from the node's own files
conclude.py    counts the clues, tells which failures are over, and words the findings
"""
