import json
import os
from pathlib import Path

import pytest
from support import PICTURE, TINY, documents, left_out, story, write

import labml_lm
from labml_lm import UserError
from labml_lm.text.cache import TokenCache
from labml_lm.text.corpus import Files
from labml_lm.text.tokenizers import Bytes


def folder(name, **contents):
    for file, content in contents.items():
        write(Path(name, file.replace("__", "/").replace("_", ".")), content)
    return name


def test_folders_and_globs_give_documents_in_order_without_clutter():
    folder("books", b_txt="two", a_txt="one", sub__c_txt="three", empty_txt="", _git__x="no", Thumbs_db="\0")
    assert documents("books") == documents("books/**/*.txt") == ["one", "two", "three"]
    assert documents(write("odd [1].txt", "text")) == ["text"]
    with pytest.raises(UserError, match="Did you mean 'books'"):
        Files("boks")


@pytest.mark.parametrize("location", ["books", "books/**", "books/**/*.txt"])
def test_links_are_followed_once(location):
    folder("books", a_txt="one"), folder("elsewhere", b_txt="two")
    for link, target in {"books/more": "elsewhere", "books/same": "elsewhere", "elsewhere/back": "books"}.items():
        os.symlink(Path(target).absolute(), link)
    assert documents(location) == ["one", "two"]
    os.symlink("gone", "books/broken.txt")
    with pytest.raises(UserError, match=r"broken\.txt.*link to nothing"):
        documents(location)


@pytest.mark.parametrize("location", ["books", "books/**/*.txt"])
def test_an_unreadable_subfolder_is_an_error(location, monkeypatch):
    folder("books", a_txt="one", locked__b_txt="two")
    scandir = os.scandir

    def as_another_user(path):  # permissions do not hold for root, whom CI may run as
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.raises(UserError, match="locked: Permission denied"):
        documents(location)


def test_a_code_folder_passes_over_what_is_no_text_and_counts_it():
    folder("code", a_py="one", b_py="two", logo_gif=PICTURE, sizes_csv="w,h\n1,2\n", package_json='{"name": "a"}')
    assert documents("code") == ["one", "two"]
    assert left_out(Files("code")) == {"files with no column 'text'": 2, "files that are not text": 1}
    with pytest.raises(UserError, match="binary"):
        documents(["code/a.py", "code/logo.gif"])
    with pytest.raises(UserError, match=r"c\.py is not valid utf-8"):  # text is never passed over
        documents(folder("code", c_py="café".encode("cp1252")))


def test_a_stray_may_be_in_any_state_but_a_table_with_the_column_may_not():
    folder(
        "code", a_py="one", old_csv="größe\n1\n".encode("cp1252"), cut_zip=b"PK\3\4", tsconfig_json="{ // a comment\n}"
    )
    assert documents("code") == ["one"]
    for name, content in {
        "b.jsonl": '{"text": "a}\n',
        "b.tsv": 'text\n"a ""b"""\nc"\n',
        "b.txt": "渡船一\n".encode("utf-16-le"),
    }.items():
        with pytest.raises(UserError, match=name):
            documents([write(f"code/{name}", content).parent])
        Path("code", name).unlink()


def test_a_folder_of_pdfs_is_not_its_readme():
    with pytest.raises(UserError, match="PDF"):
        documents(folder("papers", README_md="About", a_pdf="%PDF-1.7"))


def test_the_tables_that_were_meant_are_never_passed_over():
    row = json.dumps({"body": "one"}) + "\n"
    with pytest.raises(UserError, match=r"a\.jsonl.* no column 'text'"):
        documents(folder("shards", a_jsonl=row * 2, README_md="About", info_json='{"rows": 2}', b_jsonl=row))
    assert documents("shards", text_column="body") == ["About", "one", "one", "one"]
    with pytest.raises(UserError, match=r"c\.jsonl.* no column 'body'"):
        documents(folder("shards", c_jsonl='{"text": "two"}\n'), text_column="body")


@pytest.mark.parametrize("location", [".", "**/*", "*"])
def test_runs_caches_and_datastores_are_never_corpus(location):
    write("a.txt", story(60))
    keys = {
        "samples.enabled": True,
        "samples.every_n_steps": 2,
        "samples.save_dir": "seen",
        "samples.max_new_tokens": 2,
    }
    run = labml_lm.train(TINY | keys, text=location, max_steps=4, stop_after_steps=2)
    labml_lm.load(run).index(out="store", max_entries=100)
    assert labml_lm.resume(run).status == "finished"
    assert documents(location) == [story(60)]
    assert len(documents(folder("logs", server_log="a user's own"))) == 1


class ReplacedAndPutBack(Files):
    def _passages(self, tally):
        os.replace("a.txt", "kept.txt")
        write("a.txt", "new")
        yield from super()._passages(tally)
        os.replace(write("kept.txt.copy", "old"), "a.txt")


def test_a_file_that_is_replaced_in_use_poisons_no_cache():
    cache, early = TokenCache(Path("cache")), Files(write("a.txt", "old"))
    early.identity()
    with pytest.raises(UserError, match=r"a\.txt changed while"):
        cache.tokens(ReplacedAndPutBack(Path("a.txt")), Bytes())
    write("a.txt", "new")
    with pytest.raises(UserError, match=r"a\.txt changed while"):
        cache.tokens(early, Bytes())
    assert bytes(cache.tokens(Files(write("a.txt", "old")), Bytes()).ids) == b"old"
