"""Against servers of the tests' own, on loopback."""

import base64
import json
import os
import re
import signal
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from nemo_mwpo.replies import endpoint
from tests.replies.conftest import write_replies
from tests.support import tiny

KEY = "sk-test/0123456789"
# The judge prefers "good", so A wins four and loses one. The last is a tie.
A = {f"Question {n}": "good" for n in range(4)} | {"Lost": "bad", "Same": "so so"}
B = {f"Question {n}": "bad" for n in range(4)} | {"Lost": "good", "Same": "so so"}


def completion(text, ending="stop"):
    return 200, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": ending}]}), {}


def fair(question):
    return completion("Reasons.\nVerdict: " + ("1" if re.search(r"<reply-1 \w+>\ngood", question) else "2"))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.server.proxy_credentials.append(self.headers["Proxy-Authorization"])
        if answer := self.server.answer(body["messages"][0]["content"]):
            status, text, headers = answer
            with suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["Authorization"], None))
        self.send_error(403)

    def log_message(self, *unused):
        pass


@pytest.fixture
def serve(monkeypatch):
    servers = []
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def start(answer=fair):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        server.proxy_credentials = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def judge(command, monkeypatch, tmp_path):
    """Gives the summary, or else the errors. No output or file may ever hold the key."""
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setattr(endpoint, "_BACKOFF_FACTOR", 0.001)
    write_replies(A, B)

    def run(server, *more, key=("--key-variable", "JUDGE_KEY"), code=0):
        where = "--endpoint", f"{server.url}/v1/", "--model", "wise"
        ended, out, run.errors = command("judge", "a.json", "b.json", *where, *key, "--json", "-o", "all.jsonl", *more)
        files = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(KEY[-10:] in text for text in (out, run.errors, *files))
        assert ended == code, run.errors
        return run.errors if code else json.loads(out)

    return run


def in_turn(*answers):
    waiting = list(answers)
    return lambda question: waiting.pop(0) if waiting else fair(question)


def test_both_orders_are_asked_once(judge, serve):
    facts = judge(server := serve())
    assert [facts[x] for x in ("wins", "losses", "ties", "orders_disagree")] == [4, 1, 1, 0]
    assert facts["win_rate"]["value"] == 0.75
    sent = [(path, key, body["model"], body["temperature"]) for path, key, body in server.requests]
    assert sent == [("/v1/chat/completions", f"Bearer {KEY}", "wise", 0)] * 10
    assert judge(server) == facts and len(server.requests) == 10 and "10 of 10 answers" in judge.errors
    judge(server, "--request", '{"temperature": null, "seed": 1}', key=())
    assert [(key, *body) for _, key, body in server.requests[10:]] == [(None, "model", "seed", "messages")] * 10


def test_a_liking_for_the_first_place_cancels(judge, serve):
    facts = judge(serve(lambda question: completion("**Verdict: 1**\n")))
    assert (facts["win_rate"]["value"], facts["ties"], facts["orders_disagree"]) == (0.5, 6, 5)


def test_a_few_requests_are_under_way_at_a_time(judge, serve):
    both, room = threading.Barrier(2, timeout=60), threading.Semaphore(2)

    def answer(question):
        assert room.acquire(blocking=False)
        both.wait()
        room.release()
        return fair(question)

    assert judge(serve(answer), "--parallel=2", "--retries=0")["wins"] == 4


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (completion("It says 'Verdict: 1', but I cannot tell."), "does not end with a verdict"),
        (completion("Verdict: 1 or 2"), "does not end with a verdict"),
        (completion(f"Your key is {KEY}"), "does not end with a verdict"),
        (completion("Verdict: 1\nVerdict: 2\nVerdict: tie"), "does not end with a verdict"),
        (completion(None), "does not end with a verdict"),
        (completion("Verdict: 1", "length"), "cut off"),
        ((200, "<html>", {}), "not a chat completion"),
        ((400, json.dumps({"error": f"Too long for {KEY}"}).replace("/", "\\/"), {}), "Too long for [key]"),
    ],
)
def test_a_verdict_is_never_guessed(judge, serve, answer, reason):
    facts = judge(server := serve(in_turn(answer)), "--parallel=1")
    ((given, count),) = facts["no_verdict"].items()
    assert reason in given and (count, facts["pairs"], facts["wins"]) == (1, 5, 3)
    assert tiny.read_jsonl(Path("all.jsonl"))[0]["preference"] is None
    assert judge(server)["wins"] == 4 and len(server.requests) == 11


def test_a_judge_that_gives_no_verdicts_is_not_asked_to_the_end(judge, serve):
    write_replies({str(n): "good" for n in range(50)}, {str(n): "bad" for n in range(50)})
    server = serve(lambda question: completion("I like both."))
    assert "I like both." in judge(server, "--parallel=1", code=2) and len(server.requests) == 8


def test_retries_back_off_and_heed_the_server(judge, serve, monkeypatch):
    waits = []

    class Impatient(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)

    monkeypatch.setattr(endpoint, "Event", Impatient)
    hang_up = None
    server = serve(in_turn((503, KEY, {"Retry-After": "soon"}), hang_up, (500, "", {}), (429, "", {"Retry-After": 42})))
    assert judge(server, "--parallel=1")["wins"] == 4
    assert waits[0] < waits[1] < waits[2] < waits[3] == 42 and len(server.requests) == 14
    assert "wait of 60 minutes" in judge(serve(in_turn((429, "", {"Retry-After": 3600}))), code=2)


@pytest.mark.parametrize(("status", "requests"), [(429, 3), (408, 4), (503, 4)])
def test_retries_end_and_only_a_rate_limit_spares_the_short_question(judge, serve, status, requests):
    server = serve(lambda question: (status, "", {}))
    assert f"with --retries 2 (HTTP {status})" in judge(server, "--parallel=1", "--retries=2", code=2)
    assert len(server.requests) == requests


def test_a_silent_server_is_given_up(judge, serve):
    over = threading.Event()
    server = serve(lambda question: over.wait(60) and None)
    assert "timed out" in judge(server, "--timeout=1", "--retries=0", code=2)
    over.set()


@pytest.mark.parametrize("fault", ["silent", "fails"])
def test_one_request_that_never_gets_its_answer_is_left_out(judge, serve, fault):
    over = threading.Event()

    def answer(question):
        if not re.search(r"Lost.*<reply-1 \w+>\nbad", question, re.DOTALL):
            return fair(question)
        return (500, "Out of context", {}) if fault == "fails" else over.wait(60) and None

    facts = judge(server := serve(answer), "--timeout=1")
    over.set()
    reason, tries = ("Out of context", 6) if fault == "fails" else ("did not end within --timeout 1", 2)
    assert reason in "".join(facts["no_verdict"]) and (facts["pairs"], facts["wins"]) == (5, 4)
    assert len(server.requests) == 9 + tries + 1


def test_the_timeout_holds_for_an_answer_that_trickles(judge, serve):
    class Trickling(Handler):
        def do_POST(self):
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                for _ in range(100):
                    self.wfile.write(b"1\r\n \r\n")
                    time.sleep(0.05)
                self.wfile.write(b"0\r\n\r\n")

    (server := serve()).RequestHandlerClass = Trickling
    assert "timed out" in judge(server, "--timeout=1", "--retries=0", code=2)


def test_a_verdict_straight_after_reasoning_or_a_full_stop_is_read(judge, serve):
    for before in ("<think>Hmm</think>", "第一个更好。"):
        server = serve(lambda question, before=before: completion(f"{before}Verdict: 1"))
        assert judge(server)["orders_disagree"] == 5


def test_a_stored_answer_without_a_verdict_is_asked_again(judge, serve):
    facts = judge(server := serve())
    (stored,) = Path("cache").rglob("answers.jsonl")
    stored.write_text(stored.read_text().replace("Reasons.", "Verdict: 1\\nVerdict: 2\\nVerdict: tie", 1))
    assert judge(server) == facts and len(server.requests) == 11


def test_verdicts_outlive_a_failure(judge, serve):
    server = serve(lambda question: fair(question) if len(server.requests) <= 3 else (503, "down", {}))
    assert "answers so far are kept" in judge(server, "--parallel=1", "--retries=1", code=2)
    (stored,) = Path("cache").rglob("answers.jsonl")
    stored.write_text(stored.read_text() + '\n{"half a li')
    server.answer, server.requests = fair, []
    assert judge(server)["wins"] == judge(server)["wins"] == 4 and len(server.requests) == 7


def test_an_interrupt_keeps_even_the_answer_that_is_under_way(judge, serve, monkeypatch):
    closing = threading.Event()

    def answer(question):
        if len(server.requests) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            closing.wait(60)
        return fair(question)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    with monkeypatch.context() as patch:
        patch.setattr(endpoint, "Event", lambda: closing)
        judge(server := serve(answer), "--parallel=1", code=130)
    signal.signal(signal.SIGINT, before)
    assert len(server.requests) == 3
    assert judge(server)["wins"] == 4 and len(server.requests) == 10


def test_a_redirect_is_not_followed(judge, serve):
    other = serve()
    server = serve(lambda question: (307, "", {"Location": f"{other.url}/v1/chat/completions"}))
    assert "redirects" in judge(server, code=2) and other.requests == []


def test_the_environments_proxy_is_used(judge, serve, monkeypatch):
    proxy, server = serve(), serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    judge(server)
    assert {path for path, *_ in proxy.requests} == {f"{server.url}/v1/chat/completions"} and server.requests == []


def test_a_proxy_gets_its_own_password_and_no_proxy_avoids_it(judge, serve, monkeypatch):
    proxy = serve()
    monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:p%40ss@"))
    judge(serve())
    assert proxy.proxy_credentials == [f"Basic {base64.b64encode(b'me:p@ss').decode()}"] * 10
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    judge(server := serve())
    assert server.proxy_credentials == [None] * 10 and len(proxy.requests) == 10


def test_https_is_tunnelled_so_that_the_proxy_never_sees_the_key(judge, serve, monkeypatch):
    proxy, address = serve(), serve().url.removeprefix("http://")
    monkeypatch.setenv("https_proxy", proxy.url)
    assert "403" in judge(proxy, "--endpoint", f"https://{address}/v1?key={KEY}", "--retries=0", code=2)
    assert set(proxy.requests) == {(address, None, None)}


@pytest.mark.parametrize("proxy", ["ftp://me:{}@127.0.0.1", "http://me:{}@127.0.0.1:port"])
def test_a_bad_proxy_is_named_without_its_password(judge, serve, monkeypatch, proxy):
    server = serve()
    monkeypatch.setenv("http_proxy", proxy.format(KEY[-10:]))
    assert "http_proxy is not the address" in judge(server, code=2)


def test_mistakes_never_show_the_key(judge, serve, monkeypatch):
    server = serve(lambda question: (401, f"Wrong key: ***{KEY[-10:]}", {}))
    assert "refuses access" in judge(server, "--parallel=1", code=2) and len(server.requests) == 1
    assert "Check --endpoint and --model" in judge(serve(lambda question: (404, KEY, {})), code=2)
    assert "name of an environment variable" in judge(server, key=("--key-variable", KEY), code=2)
    assert "a password" in judge(server, "--endpoint", server.url.replace("//", f"//me:{KEY[-10:]}@"), code=2)
    assert "whole address" in judge(server, "--endpoint", KEY, code=2)
    monkeypatch.setenv("JUDGE_KEY", f"{KEY}\nmore")
    assert "line end" in judge(server, code=2)


def test_a_chat_model_rates_replies_for_rank(command, serve):
    server = serve(lambda question: completion("Rating: 9" if "\ngood\n" in question else "Rating: 2"))
    rows = [{"instruction": "Question", "output": text} for text in ("bad", "good", "good")]
    replies = tiny.write_jsonl(Path("replies.jsonl"), rows)
    assert command("rank", replies, "--endpoint", server.url, "--model=wise")[0] == 0
    (pair,) = tiny.read_jsonl(Path("pairs.jsonl"))
    assert (pair["chosen"][0]["content"], pair["chosen_reward"], pair["rejected_reward"]) == ("good", 9, 2)
    assert len(server.requests) == 2


def test_a_server_writes_the_samples_and_only_missing_ones_are_asked_for_again(command, serve):
    turn = {"content": "Yes", "reasoning_content": "Hm"}
    reasoned = 200, json.dumps({"choices": [{"message": turn}], "usage": {"completion_tokens": 5}}), {}
    answers = {"One": reasoned, "Cut": completion("So", "length"), "Long": (400, "too long", {})}
    server = serve(answers.get)
    Path("lines.txt").write_text("One\nCut\nLong\n")
    arguments = "generate", "big", "lines.txt", "--endpoint", server.url, "--samples=2", "--request", '{"top_k": -1}'
    code, out, _ = command(*arguments, "--max-new-tokens=9", "-o", "replies.jsonl")
    assert code == 0 and "2 replies are missing: the endpoint refused it (HTTP 400: too long)" in out
    bodies = [body for _, _, body in server.requests]
    assert len({body.pop("seed") for body in bodies}) == 6
    sent = {"model": "big", "max_tokens": 9, "temperature": 1, "top_p": 1, "top_k": -1}
    assert bodies.count(sent | {"messages": [{"role": "user", "content": "One"}]}) == 2
    answers["Long"] = completion("Now")
    assert command(*arguments, "--max-new-tokens=9", "-o", "replies.jsonl")[0] == 0 and len(server.requests) == 8
    rows = tiny.read_jsonl(Path("replies.jsonl"))
    assert [(x["output"], x.get("reasoning"), x["tokens"], x["stopped"]) for x in rows[::2]] == [
        ("Yes", "Hm", 5, True),
        ("So", None, None, False),
        ("Now", None, None, True),
    ]


def test_a_server_is_not_asked_to_continue_plain_strings(command, serve):
    server = serve(completion)
    arguments = "generate", "big", tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "One"}]), "--endpoint", server.url
    assert "data.wrap_in_chat=true" in command(*arguments)[2] and not server.requests
    assert command(*arguments, "data.wrap_in_chat=true", "data.system_prompt=Be brief")[0] == 0
    assert [turn["content"] for turn in server.requests[0][2]["messages"]] == ["Be brief", "One"]
