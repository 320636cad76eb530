"""The examples in docs/make.md."""

import subprocess

from tests.support.builds import make, read, write
from tests.support.docs import example

PAGE = "docs/make.md"


def test_the_examples():
    write({"mario.ini": example(PAGE, "ini", "[merge]")})
    done = subprocess.run(["bash", "-ec", example(PAGE, "sh", "--force")], check=True, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "seq 5 > north.csv",
        "seq 5 > south.csv",
        "sort -n north.csv south.csv > north-south.csv",
        "# north.csv: it is forced",
        "# north-south.csv: north.csv is to be made",
    ]
    assert read("north-south.csv").split() == list("1122334455")
    assert read("build.dot").count("->") == 3

    write(
        {"pack.ini": example(PAGE, "ini", "[pack]"), "site.ini": "site = us", "luigi.cfg": example(PAGE, "cfg", "disk")}
    )
    printed = make("-f", "pack.ini").stdout
    assert sorted(printed.splitlines()) == ["packing north-south.csv for us", "packing north.csv for us"]
    assert subprocess.check_output(["zcat", "south.csv.gz"], text=True) == read("south.csv")
