"""What the next start does. Pure: no disk, clock or process.

Read it in the order of the decision:

1. witnesses.py: whose installation is this, and what do it and the board remember?
2. naming.py: which name?
3. decision.py: which password, for that name?

It words nothing. boot/wording.py turns its notes into findings.
"""
