"""Input past a limit is refused, in a process with capped memory and CPU time."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest
from layouts import write_files
from servers import serve_directory

SCRIPT = """
import json, resource, sys
import dfisher
from dfisher.errors import DfisherError

dfisher.Run  # Imports happen before the limits apply.
used = resource.getrusage(resource.RUSAGE_SELF)
resource.setrlimit(resource.RLIMIT_CPU, (int(used.ru_utime + used.ru_stime) + 20,) * 2)
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for name, source in json.loads(sys.argv[1]).items():
    options = {"headres": {}} if name == "option" else None
    try:
        dfisher.Run("run", train={"a": source}, storage_options=options).list_images()
    except DfisherError as error:
        print(json.dumps([name, str(error)]))
"""
MESSAGES = {
    "links": "more than 64 paths",
    "linked.tar": "64 hard links",
    "nested.tar": "4 levels",
    "deep": "more than 100 directories deep",
    "ids.csv": "20,000 of the 20,000 classes",
    "cell.csv": "Line 3 of",
    "option": "no storage option 'headres'",
}


def nest_tars(depth, link_count):
    content, name = b"image", "a.jpg"
    for _ in range(depth):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
            for index in range(link_count):
                link = tarfile.TarInfo(f"{index}{name}")
                link.type, link.linkname = tarfile.LNKTYPE, name
                tar.addfile(link)
        content, name = buffer.getvalue(), "a.tar"
    return content


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    write_files(root, {f"links/{i}/a.jpg": "" for i in range(14)} | {"a.jpg": ""})
    for i in range(14):
        for j in range(14):
            (root / f"links/{i}/to{j}").symlink_to(root / f"links/{j}")
    os.makedirs(root / "deep" / ("d/" * 150))
    write_files(
        root,
        {"linked.tar": nest_tars(4, 100), "nested.tar": nest_tars(50, 0)}
        | {"ids.csv": "path,label\na.jpg,x\n" + "".join(f"{i}.jpg,{i}\n" for i in range(19_999))}
        | {"cell.csv": f"path,label,mask\na.jpg,cat,\nb.jpg,dog,{'7' * 3_000_000}\n"},
    )
    with serve_directory(root) as server:
        sources = {name: name for name in MESSAGES} | {"option": f"{server.url}/ids.csv"}
        command = [sys.executable, "-c", SCRIPT, json.dumps(sources)]
        output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert output.returncode == 0, output.stderr
    return dict(map(json.loads, output.stdout.splitlines()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
def test_input_past_a_limit_is_refused_with_its_cause(refusals):
    for name, message in MESSAGES.items():
        assert message in refusals[name]
