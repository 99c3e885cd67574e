import json
import shlex

import pytest
import yaml

from nodepw_agent.findings import Problem
from nodepw_agent.tables import INVENTORY_LIMIT, parse_inventory
from tests.render.rendering import CASES, FLEET
from tests.support.node import run
from tests.support.parts import part, sh

SAMPLES = {path.name: path.read_text() for path in sorted((CASES / "inventories").iterdir())}
ANSIBLE = {name: SAMPLES.pop(name) for name in ("hosts.ini", "inventory.yml")}
NODES = {
    "apiVersion": "v1",
    "items": [{"kind": "Node", "metadata": {"name": name}} for name in ("w1", "w2")],
}
PLAY = "  play #{0} (all): Play {0}\tTAGS: []\n    pattern: ['all']\n    hosts ({0}):\n      w1\n"
SAMPLES |= {
    "no headers": "w1   Ready   <none>   4d   v1\nw2   NotReady,SchedulingDisabled   etcd",
    "wide": "NAME  STATUS  OS-IMAGE\nw1  Ready  Ubuntu 22.04 LTS\nw2  Ready  SLE Micro\n",
    "labels": "NAME  STATUS  LABELS\nw1  Ready  a=b,c=d\nw2  Ready  a=b\n",
    "custom columns": "IP  NODE\n192.0.2.1  w1\n192.0.2.2  w2\n",
    "two listings": "NAME\nw1\nNAME\nw2\n",
    "jsonpath": "w1 w2",
    "json": json.dumps(NODES, indent=4),
    "yaml": yaml.safe_dump(NODES),
    "playbook": f"\nplaybook: site.yml\n\n{PLAY.format(1)}\n{PLAY.format(2)}      w2\n",
    "one column": "hostname\nw1\nw2\n",
    "spaced heading": '"Node Name"\n"w1"\n"w2"\n',
    "spreadsheet": 'sep=;\r\nRacks;\r\n;\r\nRack;Host Name\r\n"#4; top";W1\r\n5;w2\r\n;\r\n',
    "tabs": "server\track\nw1\tr4\nw2\tr4\n",
    "the role node": "w1   Ready   node\nw2   Ready   node\n",
    "titled, in colour": "Node list\n\x1b[1mNAME  STATUS\x1b[0m\nw1  Ready\nw2  Ready\n",
    "a comma in a comment": "w1  # old, host\nw2\n",
    "a label named node": "NAME  STATUS  ROLES  NODE\nw1  Ready  a  big\nw2  Ready  a  small\n",
    "a title over a CSV": "Node list\nipv4,name\n192.0.2.1,w1\n192.0.2.2,w2\n",
    "a title in a cell": "Nodes,\nname,rack\nw1,4\nw2,4\n",
    "two titles": "Node list\nExported on Monday\nname,rack\nw1,4\nw2,4\n",
    "a cell of two lines": 'name,notes\nw1,"was\nw3"\nw2,\n',
    "a cell that ends in a line break": 'name,notes\nw1,"disk\n"\nw2,"a, b"\n',
    "a cell with a line like a comment": 'name,notes\nw1,"disk\n#2 failed"\nw2,"a, b"\n',
    "two listings, headed in two cases": "name,ip\nw1,192.0.2.1\nName,IP\nw2,192.0.2.2\n",
    "a title over one column": "Kubernetes nodes\nNAME\nw1\nw2\n",
    "aligned, with blanks in cells": "Rack   Node Name\nrow 4  w1\nrow 5  w2\n",
    "fenced, under group headings": "```\nPlace,,Size\nrack,name,cores\n4,w1,8\n4,w2,8\n```\n",
    "VMs": "vmid,name,status\n101,w1,running\n102,w2,stopped\n",
    "node beats others": "hostname,node\nfirst,w1\nsecond,w2\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_form_means_the_same_two_nodes(name):
    assert parse_inventory(SAMPLES[name].encode(), "file") == ["w1", "w2"]


@pytest.mark.parametrize("text", ["server\nagent\n", "node/node\nw1\n", "w1\nhost\n"])
def test_a_node_may_have_a_name_like_a_heading(text):
    assert parse_inventory(text.encode(), "file") == text.replace("node/", "").split()


@pytest.mark.parametrize(
    "text",
    [
        "name,role\nalpha,node\nbeta,server\n",
        "NAME STATUS ROLES\nalpha Ready node\nbeta Ready node\n",
    ],
)
def test_a_row_with_a_word_like_a_heading_is_a_row(text):
    assert parse_inventory(text.encode(), "file") == ["alpha", "beta"]


@pytest.mark.parametrize(
    "first", ["Server", "Workers", "K8S-NODE", "METADATA.NAME", "vm-name", "Computer", "instance"]
)
def test_a_doubtful_first_line_is_refused_until_it_is_marked_as_a_node(first):
    with pytest.raises(Problem, match="may be a heading") as caught:
        parse_inventory(f"{first}\nW1\n".encode(), "file")
    assert "`node/` before it" in caught.value.finding.fix
    assert parse_inventory(f"node/{first}\nW1\n".encode(), "file") == [first.lower(), "w1"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (ANSIBLE["hosts.ini"], "Ansible INI inventory"),
        (ANSIBLE["inventory.yml"], "Ansible YAML inventory"),
        ("w[01:20]\n", "Ansible INI inventory"),
        ("NAME   STATUS\n", "lists no node"),
        ("  hosts (0):\n", "lists no node"),
        ("  hosts (2):\n    w1\n", "fewer than 2"),
        ("WORKER\nw1\n", "may be a heading"),
        ('"Computer"\n"w1"\n', "may be a heading"),
        ("vmid,name,node\n101,w1,pve1\n", "`name` and `node` differ"),
        ("NAME AGE NODENAME\nw1 4d harv-1\n", "`name` and `nodename` differ"),
        ("guest,host\nw1,kvm1\n", "`guest` and `host` differ"),
        ("VM,Powerstate,Host\nw1,on,esx1\n", "`vm` and `host` differ"),
        ("id,rack\nw1,r4\n", "head their column `name`"),
        ("w1,node\nw2,agent\n", "line 1: 'w1,node' is not a node name"),
        ("server,192.0.2.1\nagent,192.0.2.2\n", "line 1"),
        ("w1 192.0.2.1\n", "is not a node name"),
        ("hostname,fqdn\nw1,w1.example\n", "`hostname` and `fqdn` differ"),
        ("rack,name\nr4,top,w1\n", "line 2: it has 3 columns"),
        ("rack,node,ip\nr1,w1,192.0.2.1\nw2,192.0.2.2\n", "line 3: it has 2 columns"),
        ("ZONE  NODE  ROLE\neu    w1    agent\n      w2    agent\n", "line 3: it has 2 columns"),
        ("Place     Node  Role\nRack one  w1    a\nRack two  w2\n", "line 3: it has 2 columns"),
        ("alpha,node\nbeta,node\n", "line 1 may be a row"),
        ("name,rack\n,r4\n", "line 2: '' is not a node name"),
        ('{"items": [{"kind": "Pod", "metadata": {"name": "a"}}]}', "not a list of Nodes"),
        ("w1 w1", "duplicate"),
        ('name,notes\nw1,"open\nw2,x\n', "line 2: a quote is not closed"),
        ("alpha,agent\nbeta,node\ngamma,server\n", "line 1"),
        pytest.param("\n".join(f"w{n}" for n in range(100_001)), "more than 100,000", id="many"),
    ],
)
def test_refusals(text, said):
    with pytest.raises(Problem) as caught:
        parse_inventory(text.encode(), "file")
    code, _, message, fix, _ = caught.value.finding
    assert code == "inventory-invalid" and said in f"{message} {fix}"


@pytest.mark.slow
def test_the_command_given_for_an_ansible_inventory_converts_it(tmp_path):
    (tmp_path / "key").write_text(FLEET["fleet_key"])
    command = ("render", "boothook", "--fleet-key", "key", "--out", "out", "--inventory")
    refused = run(*command, CASES / "inventories/hosts.ini", cwd=tmp_path)
    program, *arguments = shlex.split(refused.stderr.partition("output of: ")[2])
    tools, env = part("ansible") / "bin", {"HOME": str(tmp_path), "LANG": "C.UTF-8"}
    listing = sh(tools / "python", tools / program, *arguments, env=env, input="")
    assert run(*command, "-", stdin=listing, cwd=tmp_path).status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["w1.sh", "w2.sh"]


@pytest.mark.parametrize(
    "table",
    [
        "name,cores\nw1,4\nw2,4\nTotal,8\n",
        "name\nw1\nw2\nTotal\n",
        "role,name\nTotal Access,w1\nweb,w2\nTotal,2\n",
        "rack,node,cores\na,w1,4\nb,w2,4\nGrand total,,8\n",
        "NAME   CORES\nw1     4\nw2     4\nTOTAL: 8\n",
        "| Node | Cores |\n|---|---|\n| w1 | 4 |\n| w2 | 4 |\n| **Total** | 8 |\n",
    ],
)
def test_a_tables_total_is_no_node(table):
    assert parse_inventory(table.encode(), "file") == ["w1", "w2"]


def test_a_yaml_inventory_that_is_too_large_says_so():
    nodes = "".join(f"- metadata: {{name: w{n}}}\n" for n in range(50_000))
    with pytest.raises(Problem, match="too large"):
        parse_inventory(f"apiVersion: v1\nitems:\n{nodes}".encode(), "file")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "filler", "said"),
    [
        ("", "a\n", "duplicate"),
        ("name,rack\n", "a,\n", "duplicate"),
        ("", "ab ", "duplicate"),
        ("rack,name\n", "ab,", "columns"),
        ('{"items": [', "{},", "not a list of Nodes"),
    ],
)
def test_an_inventory_at_the_limit_fits_in_1_gib(tmp_path, start, filler, said):
    (tmp_path / "key").write_text(FLEET["fleet_key"])
    (tmp_path / "big").write_text(start + filler * ((INVENTORY_LIMIT - len(start)) // len(filler)))
    options = ("--fleet-key", "key", "--out", "out", "--inventory", "big")
    capped = run(
        "render", "boothook", *options, cwd=tmp_path, through=("prlimit", "--as=1073741824")
    )
    assert said in capped.stderr
