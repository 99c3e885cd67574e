"""`doctor`: why a node is not joining. Start reading at doctor.py, which runs these steps.

Find the messages in a log:
    sources.py     opens files, gzip and the journal, as streams of bytes
    scan.py        finds the few lines that are worth a closer look
    unwrap.py      joins the lines of a message that was wrapped
    headers.py     splits a message from the host, program and time in front of it

Work out what each says. The result is a *clue*: a cause, and the node that it is about.
    signatures.py  lists the wordings that doctor knows, each with its cause
    causes.py      lists the causes: what each means, and what to do about it
    matching.py    matches a message against the signatures
    clues.py       turns a match into a clue
    node.py        gets clues from the node's own files

Draw conclusions:
    tally.py       counts equal clues
    recovery.py    tells which failures are over
    host_names.py  tells which Node a host name belongs to
    moments.py     compares the logs' time stamps
    verdicts.py    words one finding for each cause
"""
