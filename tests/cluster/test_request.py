"""Arguments and files, which are judged before kubectl is looked for."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodepw_agent.agent.names import is_valid
from nodepw_agent.cluster.hashes import parse_hashes, parse_whole_hash
from nodepw_agent.findings import Problem
from tests.cluster.samples import NEW, OLD
from tests.support.node import run

MARKED = "marked0password0123456789abcdef0"


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "code", "cause"),
    [
        ([], "", 2, "usage", "No node"),
        (["a; reboot"], "", 2, "usage", "not a node name"),
        (["a.node-password.k3s"], "", 2, "usage", "a Secret's name"),
        (["a", "b", "--hash", NEW], "", 2, "usage", "for one node"),
        (["a", "--hash", NEW, "--fleet-key", "-"], "", 2, "usage", "exclude each other"),
        (["a", "--hash", NEW, "--from-node"], "", 2, "usage", "exclude each other"),
        (["a", "--image", "x"], "", 2, "usage", "for the pod of --from-node"),
        (["a", "--from-node", "--image", ""], "", 2, "usage", "--image is empty"),
        (["a", "--from-node", "--namespace", "a/b"], "", 2, "usage", "not a namespace"),
        (["a", "--hash", "JDE6!"], "", 1, "corrupt-hash", "not valid base64"),
        (["--hashes", "-"], "a" + "," * 10**6 + " x y", 1, "corrupt-hash", "line 1"),
        (["a", "--generation", "1"], "", 2, "usage", "without a fleet key"),
        (["a", "--with-node-id"], "", 2, "usage", "without a fleet key"),
        (["a", "--distro", "k8s"], "", 2, "usage", "rke2 or k3s"),
        (["a", "--hash", ""], "", 1, "corrupt-hash", "empty"),
        (["a", "--hash", MARKED], "", 1, "corrupt-hash", "does not start"),
        (["a", "--hash", NEW[:-42]], "", 1, "corrupt-hash", "not whole"),
        (["a", "--hashes", ""], "", 1, "file-unreadable", "Cannot read"),
        (["a", "--fleet-key", ""], "", 1, "file-unreadable", "Cannot read"),
        (["a", "--fleet-key", "-"], MARKED, 1, "seed-invalid", "64 hex digits"),
        (["a", "--hashes", "-"], "# none\n", 1, "hashes-invalid", "lists no node"),
        (["a", "--hashes", "-"], f"b {NEW}", 1, "hashes-invalid", "no hash for a"),
        (["--hashes", "-"], f"\n{MARKED}", 1, "hashes-invalid", "line 2: expected"),
        (["--hashes", "-"], f"a {MARKED}", 1, "corrupt-hash", "line 1"),
        (["--hashes", "-"], f"a {NEW}\nA {OLD}", 1, "hashes-invalid", "line 2: a has another"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refuses_with_the_cause(arguments, stdin, status, code, cause):
    env = {"PATH": "/nowhere", "KUBECONFIG": "/nowhere"}
    result = run("cluster", "repair", "--yes", "--json", *arguments, stdin=stdin, env=env)
    assert result.status == status
    assert cause in result.finding(code)["message"]
    assert MARKED not in result.stdout + result.stderr


@given(
    st.dictionaries(
        st.text("abc019.-", min_size=1).filter(is_valid), st.sampled_from([OLD, NEW]), min_size=1
    ),
    st.sampled_from(["{} {}", "  {}\t{}  # rack 1", "{},{}", "{}: '{}'", '{}="{}"', '"{}";"{}"']),
    st.sampled_from(["\n", "\r\n", "\n\n# next\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_hashes_file_reads_the_same_however_it_was_saved(hashes, form, line_end, encoding):
    text = line_end.join(form.format(name.upper(), each) for name, each in hashes.items())
    assert {k: str(v) for k, v in parse_hashes(text.encode(encoding), "f").items()} == hashes


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"a", b" ", b"\n", NEW.encode()])))
def test_any_bytes_give_hashes_or_a_refusal_that_names_the_file(pieces):
    try:
        hashes = parse_hashes(b"".join(pieces), "the-file")
    except Problem as problem:
        assert str(problem).startswith("the-file")
    else:
        assert hashes and all(is_valid(name) and len(h.key) == 64 for name, h in hashes.items())


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_hash_may_be_in_base64(encode, ending):
    assert str(parse_whole_hash(encode((NEW + ending).encode()).decode())) == NEW


def test_a_hashes_file_may_come_from_a_spreadsheet():
    table = f"Node,Hash,\na,{OLD},\n,,\nb,{NEW},\n".encode()
    assert {k: str(v) for k, v in parse_hashes(table, "f").items()} == {"a": OLD, "b": NEW}


def test_a_hashes_file_may_have_base64_too():
    line = b"worker: " + base64.b64encode(NEW.encode())
    assert str(parse_hashes(line, "f")["worker"]) == NEW


@pytest.mark.parametrize(
    "text",
    [
        f"{NEW} a",
        f"hash,node\n{NEW},a",
        f"node hash\na: {NEW}",
        f'node,hash\n"a" {NEW}\nTotal,1',
        f"Node Name  Password Hash\na {NEW}",
        f'notes,node,hash\n"one, two",a,{NEW}\nTotal,1,',
        f'Rack;Password hash;Node name;Notes\nr1;"{NEW}";a;was re-imaged',
        f"| node | hash |\n|---|---|\n| a | {NEW} |",
        f"node  hash\n----  ----\na  {NEW}",
        f"node,hash\na,{NEW}\nnode,hash",
        f"Password hashes\nnode,hash\na,{NEW}",
        f"Rack 4,\nExported on Monday,\nnode,hash\na,{NEW}",
        f'node,was,hash,notes\na,{OLD},{NEW},"two\nlines"',
    ],
)
def test_a_hashes_file_may_have_its_columns_in_any_order(text):
    assert parse_hashes(text.encode(), "file") == {"a": parse_whole_hash(NEW)}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"node,rack,hash\n,r1,{NEW}", "expected a name"),
        (f"node,name,hash\npve1,a,{NEW}", "differ"),
        (f"notes,node,hash\nx,a,{NEW}\nTotal,,{NEW}", "line 3: expected a name"),
        (f"worker,hash,role\nalpha,{OLD},node\nbeta,{NEW},server", "line 1: .* column `node`"),
        (f"node,old_hash,new_hash\na,{OLD},{NEW}", "`old_hash` and `new_hash` differ"),
        (f"node,hash,hash\na,{OLD},{NEW}", "`hash` and `hash` differ"),
        (f"hash,rack\n{NEW},r1", "line 1: .* column `node`"),
        (f"node,secret\na,{NEW}", "no column is headed `hash`"),
        (f"b {OLD}\nnode,hash\na,{NEW}", "line 1: a hash comes before the header"),
        (f"a {NEW}\ntotal bad", "line 2: The hash is not valid"),
        (f"node,hash\nb,no hash\na,{NEW}", "line 2"),
    ],
)
def test_a_hash_goes_to_no_node_that_is_only_a_guess(text, says):
    with pytest.raises(Problem, match=says):
        parse_hashes(text.encode(), "file")
