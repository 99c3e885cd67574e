"""`render`: adding the hook to the user's provisioning.

run.py      one run: its options, the units to hook, and the output
payload.py  what a node is to be given, whatever the format
base.py     reads the file given to --base, and edit.py adds to it
ignition.py, cloud_init.py and capi.py are the formats. The last two deliver script.py's script.
warnings.py looks at the result for nodes that it would not protect.
"""
