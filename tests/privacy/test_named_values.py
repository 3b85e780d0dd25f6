"""A value beside a secret's name is hidden, whatever separates them, and ordinary text is not."""

import pytest

from kit.privacy.scrubber import Scrubber

VALUES = ["swordfish", "hunter2", "Zq7LEAKx9", "p@ss!w0rd#", "20240917", "Blue-Horse_9"]
FORMS = [
    *("t.py --pw X --lr 3", "--db-pw X", "--passcode X", "--pass=X", "-password X", "['--db-pw', 'X']", "--pin X"),
    *("password X", "using password X for the db", "machine h login me password X", "db_password X", "PASSWORD\tX"),
    *("the password is X.", "password for user bob: X", "DB password was set to X", "Password (again): X"),
    *("  db_password ...... X", "db_password......X", "db_password ----- X", "db_password      X", "password - X"),
    *("password => X", "password -> X", "password := X", "password → X", "password\uff1aX", "password ~ X"),
    *("| ftp_password | X |", "|password|X|", "│ password │ X │ str │", "| `password` | `X` |", "**password**: X"),
    *("Driver={SQL};Uid=me;Pwd=X;", "PWD=X;UID=me", "Server=a;Pwd=X", "user=me pass=X port=1"),
    *("('password', 'X')", '[["db_pw", "X"]]', "os.getenv('DB_PASSWORD', 'X')", "password,X", "{password: X, a: 1}"),
    *("<password>X</password>", '<add key="password" value="X"/>', '<entry name="password">X</entry>'),
    *("<name>db.password</name>\n  <value>X</value>", "<password><![CDATA[X]]></password>"),
    *("- name: DB_PASSWORD\n  value: X", '{"name": "DB_PASSWORD", "value": "X"}', "password: |\n  X\nuser: me"),
    *("db:\r\n  password: X\r\n  user: me", "password:\n  X", "[db]\npassword = X", "password: X # mine"),
    *("\x1b[1mpassword\x1b[0m \x1b[32mX\x1b[0m", "Namespace(pw='X', lr=3)", "++db.pw=X lr=3", "MY_PASS=X python t.py"),
    *(
        "http://h/x?user=me&pwd=X&a=1",
        "q=password%3DX",
        "DB_PASSWORD_PROD=X",
        "PASSWORD_2=X",
        "api_key X",
        "hf_token X",
    ),
    *("password: str = 'X'", "add_argument('--pw', default='X')", "password=SecretStr('X')", "auth=('me', 'X')"),
    *("curl -u me:X https://h", "curl -sS --user 'me:X' h", "curl -su me:X h", "['curl', '-u', 'me:X', 'h']"),
    *("Password for 'https://me@h': X", "password . . . . X", "password :: X", "my_pass=X", "Authorization: Token X"),
    "&quot;password&quot;: &quot;X&quot;",
    *("mysql -u me -pX db", "sshpass -p X ssh h", "docker login -u me -p X h", "redis-cli -h h -a X ping"),
]


def scrub(text):
    return Scrubber().text(text)


@pytest.mark.parametrize("form", FORMS)
def test_the_value_is_hidden_and_nothing_beside_it(form):
    expected = scrub(form.replace("X", "<hidden>"))

    assert expected.count("<hidden>") == 1
    assert {value: scrub(form.replace("X", value)) for value in VALUES} == dict.fromkeys(VALUES, expected)


@pytest.mark.parametrize(
    "form",
    [
        *("proxy_password: X", "[rank0]: password: X\nuser: me", "bad proxy_password: X", "db_password .... X"),
        *("| password | X |", "<password>X</password>", "Uid=me;Pwd=X;", "PASSPHRASE=X", "pw: X, user: me"),
    ],
)
@pytest.mark.parametrize("phrase", ["three plain words", "the dog has fleas"])
def test_a_password_may_be_several_words(form, phrase):
    assert scrub(form.replace("X", phrase)) == form.replace("X", "<hidden>")


def test_braces_quote_a_field_of_a_connection_string():
    assert scrub("Uid=me;Pwd={a;b c};Port=1") == "Uid=me;Pwd={<hidden>};Port=1"


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer gpt2\nmax_tokens 512\npad_token_id ...... 50256\neos_token </s>\n| eos_token | <|endoftext|> |",
        "password is required\nPassword must not be empty\npassword authentication failed for user me",
        "no password supplied, password: not set, api_key not configured, HF_TOKEN is missing",
        "forward pass 3 took 2 s, backward pass: slow, pass@1: 0.31, PASS: test_x, first pass done\npass\nx = 1",
        "pwd\n/data/x\ncd $(pwd) && ls\nPWD=/data/x OLDPWD=/tmp/tmp8o10qlkj pwd: /data/my run",
        "cls_pw: 1.0 obj_pw=1.0 (conv_pw): Conv2d(3, 8) blocks.0.conv_pw.weight pin_memory=True pin=True",
        "connect(user, password, host)\nif password is None:\npassword = getpass()\npassword = db_password",
        "if not password: raise\nfields = ['user', 'password', 'host']\npassword.strip()\nlen(password) < 8",
        "usage: t.py [--pw PW] [--db-pw DB_PW]\nerror: argument --password: expected one argument",
        "| user | password | host |\n| password |  | x |\npassword= user=me\npassword: ****\npassword:\n  file: x",
        "ssh -p 22 h; mkdir -p out; docker run -p 80:80 -u 1000:1000 x; mysql -p db; curl -u me h",
        "2 secret values were hidden. No value looked secret, so none was hidden. The secret sauce",
        "reg_token (1, 4, 768)\n| dist_token | 1.5K |\nval_token accuracy 0.9\npin 0-15\npass  # nothing to do",
        "if len(password) > LONGEST_PASSWORD:\n    shorten(x)\nseen_keys = WeakIdKeyDictionary()\nPassword::Check",
        "tgt_token = labels\nlog_in(api_key=from_vault, user=me)",
        "missing key encoder.layer0conv1x1, token 50256, passed 3 tests, author: ada, bypass=on",
    ],
)
def test_ordinary_text_stays(text):
    assert scrub(text) == text


def test_a_value_that_was_named_once_is_known_afterwards():
    assert scrub("db_password ... swordfish\nrefused swordfish") == "db_password ... <hidden>\nrefused <hidden>"
