"""What the next start does. Pure: no disk, clock or process.

facts.py has all that goes in, and outcome.py what comes out. The steps are those of the manual:

1. owner.py: whose installation is this, and which records are this node's?
2. name.py: which name?
3. password.py: which password, for that name?
4. record.py: what is saved, and where?

events.py imagines the facts after a reboot or a re-image. Nothing here words a message:
node/messages.py turns the notes of an outcome into findings.
"""
