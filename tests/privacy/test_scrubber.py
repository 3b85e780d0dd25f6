import shlex

import pytest

from kit.privacy.scrubber import Scrubber


def scrub(text):
    return Scrubber().text(text)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("", ""),
        ('File "/home/ada/x.py", line 3', 'File "~/x.py", line 3'),
        ("/Users/grace.hopper/x and /root/y, in /root.", "~/x and ~/y, in ~."),
        ("--data=/mnt/nfs/home/ada/set -I/home/ada/include", "--data=~/set -I~/include"),
        ("file:///home/ada/x", "file://~/x"),
        (r"C:\Users\ada\x.py", r"~\x.py"),
        ("/home/\x1b[1mada\x1b[0m/x", "~/x"),
        ("a\udc80b\x00c", "a\ufffdb\ufffdc"),
    ],
)
def test_scrub(text, shown):
    assert scrub(text) == shown


@pytest.mark.parametrize("text", ["wins/home/mean", "tree/root", "/rootfs/x", "https://example.org/home/page", "LR=3"])
def test_text_that_only_looks_private_is_kept(text):
    assert scrub(text) == text


def test_an_unusual_home_and_this_process_s_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("HOME", "/scratch/u17")
    monkeypatch.setenv("EXAMPLE_API_KEY", "made-up-value")

    assert scrub("/scratch/u17/x /scratch/u170 made-up-value") == "~/x /scratch/u170 <hidden>"


# Put together here, so that no scanner of repositories takes them for real ones.
RANDOM = "q7Xw2Lp9" * 5
TOKENS = [f"{start}{RANDOM}" for start in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-proj-", "xoxb-")]
TOKENS += ["AKIA" + "Q7XW2LP9" * 2, f"eyJ{RANDOM}.{RANDOM}.{RANDOM}"]


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Namespace(lr=0.1, wandb_key='{}', epochs=2)", "two words"),
        ("python train.py --wandb-key {} --lr 3", "abcdef"),
        ("['--hf-token', '{}', '--lr']", "abcdef"),
        ("overrides: ['+logger.api_key={}', 'lr=3']", "abcdef"),
        ("logger:\n  api_key: {}\n  name: x", "abcdef"),
        ('{{"clientSecret": "{}", "a": 1}}', r"a\"b"),
        (r'"{{\"password\": \"{}\"}}"', "abcdef"),
        ("environ({{'LANG': 'C', 'WANDB_API_KEY': '{}'}})", "abcdef"),
        ("os.environ['HF_TOKEN'] = '{}'", "abcdef"),
        ("export PGPASSWORD={}", "1234"),
        ("Server=db;Password={};Port=1", "a&b"),
        ("cannot reach postgres://me:{}@db/x today", "pw"),
        ("redis://:{}@db:6379/0", "p@ss/w:rd"),
        ("https://{}@example.org/repo.git", RANDOM),
        ("GET /v1?token={}&page=2", RANDOM),
        ("Authorization: Bearer {}", RANDOM),
        ("wandb.login(key='{}')", "0a1b2c3d" * 5),
        ("wandb: cannot log in with {}.", "0a1b2c3d" * 5),
        ("Incorrect API key provided: {}.", RANDOM),
        ("| api_key | {} |", RANDOM),
        ("add_argument('--api-key', default='{}')", RANDOM),
        ("-----BEGIN RSA PRIVATE KEY-----\n{}-----END RSA PRIVATE KEY-----", f"{RANDOM}\n{RANDOM}\n"),
        *(("no access for {}, sorry", token) for token in TOKENS),
    ],
)
def test_a_secret_is_hidden_and_nothing_beside_it(text, secret):
    shown = scrub(text.format(secret))

    assert shown == text.format("<hidden>")
    assert scrub(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "AUC=0.93 NCCL_DEBUG=INFO\nCUDA_VISIBLE_DEVICES=0,1\n{'TOKENIZERS_PARALLELISM': 'false'}",
        "Namespace(api_key=None, max_tokens=512, pad_token='[PAD]', hf_token='', monitor_key='val_top5')",
        "key='MulticlassF1Score' key=val/loss_epoch token: the ms_per_token=3.25 tokens=123456789",
        "KeyError: 'backbone.layer1.0.conv1.weight' at key layers.0.self_attn",
        "login(api_key=args.api_key, password=password, token=os.environ['HF_TOKEN'])",
        "def connect(password: str = None): url = f'postgres://me:{password}@db'",
        "wrong password: authentication failed",
        "usage: train.py [--api-key API_KEY] --use-auth-token model.bin --token-file /run/t",
        "api_key: ${oc.env:WANDB_API_KEY} credentials=/etc/creds.json PWD=/tmp/tmp8o10qlkj",
        "commit 4e98ff975668dc093a6610647233951af5bc2538, http://host:8080/a@b, ssh://git@example.org/x",
        "forward_pass=train task-1234567890abcdefghijklmnop",
    ],
)
def test_what_the_reader_needs_stays(text):
    assert scrub(text) == text


@pytest.mark.parametrize(
    ("later", "shown"),
    [
        ("refused a b'c/d&e1234!", "refused <hidden>!"),
        ("x=a%20b%27c%2Fd%26e1234", "x=<hidden>"),
        ("cut short: a b'c/d&e... and on", "cut short: <hidden>... and on"),
        ("a b'c/d&f", "a b'c/d&f"),
        ("hush, but not hushed", "<hidden>, but not hushed"),
    ],
)
def test_a_value_once_known_to_be_secret_is_hidden_wherever_it_is(later, shown):
    scrubber = Scrubber()
    scrubber.command(["train.py", "--password", "a b'c/d&e1234", "db.password=hush"])

    assert scrubber.text(later) == shown
    assert scrub(later) == later


def test_markup_and_its_scripts_stay_whole():
    scrubber = Scrubber()
    scrubber.command(["--password", "abbr", "--api-key", "a<b>&c1234"])
    script = "<script>let password = input.value</script>"

    shown = scrubber.html(f'<abbr title="a&lt;b&gt;&amp;c1234">abbr &lt;i&gt; token=&#39;{RANDOM}&#39;</abbr>{script}')

    mark = "&lt;hidden&gt;"
    assert shown == f'<abbr title="{mark}">{mark} &lt;i&gt; token=&#x27;{mark}&#x27;</abbr>{script}'


def test_a_value_counts_once_however_often_and_in_whatever_spelling():
    scrubber = Scrubber()
    assert scrubber.tally == "No value looked secret, so none was hidden."

    scrubber.command(["--password", "a/b c1234", "--token=k"])
    scrubber.text("a/b c1234 password='a/b c1234' db://me:a%2Fb%20c1234@x")

    assert scrubber.tally == "2 secret values were hidden on this page."


def test_a_command_keeps_its_quoting_and_loses_what_is_private():
    command = ["env", "MY_SECRET=a b", "python", "/home/ada/my work/t.py", "--lr=3", "--api-key", "k", "--hf-token=k"]

    shown = Scrubber().command(command)

    assert " ~/'my work/t.py' " in shown
    assert shlex.split(shown) == [
        *("env", "MY_SECRET=<hidden>", "python", "~/my work/t.py"),
        *("--lr=3", "--api-key", "<hidden>", "--hf-token=<hidden>"),
    ]


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("curl -u 'me:a b' -s x", "curl -u 'me:<hidden>' -s x"),
        ("mysql -pabc db", "mysql '-p<hidden>' db"),
        ("bash -c 'sshpass -p abc ssh -p 22 x'", "bash -c 'sshpass -p <hidden> ssh -p 22 x'"),
        ("t.py --pw abc --db-pw=1 -p 3", "t.py --pw '<hidden>' '--db-pw=<hidden>' -p 3"),
    ],
)
def test_a_command_loses_the_passwords_of_tools_and_short_options(command, shown):
    assert Scrubber().command(shlex.split(command)) == shown


@pytest.mark.parametrize("word", ["rank", "deadlock", "all_reduce", "error", "hidden"])
def test_a_secret_that_is_one_of_our_words_leaves_our_wording_alone(monkeypatch, word):
    monkeypatch.setenv("DB_PASSWORD", word)
    ours = "deadlock: rank 0 is in all_reduce, and one rank raised an error: <hidden>"
    scrubber = Scrubber()
    scrubber.expect_quotations([f"cannot log in with {word} on rank 1", word])

    assert scrubber.text(ours) == ours
    assert scrubber.data({word: word, "kind": "deadlock"}) == {word: word, "kind": "deadlock"}
    assert scrubber.text(f"DB_PASSWORD={word}") == "DB_PASSWORD=<hidden>"
    if word != "hidden":
        quoting = "crash: rank 1 raised OSError: cannot log in with {} on rank 1"
        assert scrubber.text(quoting.format(word)) == quoting.format("<hidden>")
        assert scrubber.text(f"rank 1 raised KeyError: {word}") == "rank 1 raised KeyError: <hidden>"
        assert scrubber.output(f"rank 0 tried {word}") == "rank 0 tried <hidden>"


def test_saved_data_keeps_its_paths_and_its_odd_characters(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "okapi")
    place = {"file": "/home/ada/okapi/my okapi.py", "line": 3, "keys": ["a\x1b[1mb"], "note": "at okapi.py:3"}

    assert Scrubber().data({**place, "source": "log_in('okapi')"}) == {**place, "source": "log_in('<hidden>')"}


def test_a_script_teaches_its_strings_and_not_its_names():
    scrubber = Scrubber()

    scrubber.learn_from_code('password = okapi\nDSN = """\nUid=me;Pwd=gnu-17;\n"""\nlog_in(pw="zebra")')

    assert scrubber.text("okapi gnu-17 zebra") == "okapi <hidden> <hidden>"
