"""The shared cache, against a real Redis and a real S3 server on loopback."""

import contextlib
import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
from urllib.parse import urlencode

import pytest
import standin
from support import (
    ROOT,
    build_elsewhere,
    cli,
    environment,
    finish_build,
    python,
    start_build,
    store,
    wait_until,
    wrapper,
)

from jitcache.cache.storage import remote

PASSWORD = "pa55w0rd"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def server(command, port, folder):
    with subprocess.Popen(
        list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None, 120)
            assert process.poll() is None, "the server did not start"
            yield process
        finally:
            process.kill()


@pytest.fixture
def redis_server(program, tmp_path):
    import redis

    (port,) = free_ports(1)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", PASSWORD]
    command += ["--unixsocket", "socket"]
    with server(command, port, tmp_path) as process:
        url = f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        with redis.Redis.from_url(url) as client:
            yield {"JITCACHE_REMOTE": url}, client, process


@pytest.fixture(scope="module")
def s3_server(program, tmp_path_factory):
    import s3fs

    folder = tmp_path_factory.mktemp("s3")
    (folder / "s3.json").write_text(
        f'{{"identities": [{{"name": "test", "credentials": [{{"accessKey": "test", "secretKey": "{PASSWORD}"}}], "actions": ["Admin", "Read", "Write", "List"]}},'
        f'{{"name": "unlisted", "credentials": [{{"accessKey": "unlisted", "secretKey": "{PASSWORD}"}}], "actions": ["Read", "Write"]}}]}}'
    )
    ports = dict(
        zip(
            (f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")),
            free_ports(8),
            strict=True,
        )
    )
    command = [program("weed"), "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += [
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
        "-volume.minFreeSpace=0",
        "-s3.port.iceberg=0",
    ]
    with server([*command, *(f"-{name}={port}" for name, port in ports.items())], ports["s3.port"], folder):
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        files = s3fs.S3FileSystem(key="test", secret=PASSWORD, endpoint_url=endpoint, use_listings_cache=False)
        files.mkdir("kernels")
        for number in range(20):  # One of the first writes stalls while the server allocates its volumes.
            files.pipe_file(f"kernels/warm/{number}", os.urandom(5000))
        variables = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": PASSWORD}
        yield variables | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}, files


@pytest.fixture(params=["redis", "s3"])
def shared(request, tmp_path):
    """The variables that name a remote, and a function that spoils what it holds."""
    if request.param == "redis":
        variables, client, _ = request.getfixturevalue("redis_server")
        return variables, lambda: [client.setrange(key, 500, "spoilt") for key in client.keys("*")]
    variables, files = request.getfixturevalue("s3_server")
    root = f"kernels/{tmp_path.name}"
    return variables | {"JITCACHE_REMOTE": f"s3://{root}"}, lambda: [
        files.pipe_file(path, b"spoilt" * 50) for path in files.find(root)
    ]


@pytest.fixture
def machine(tmp_path):
    def build_on(name, variables, source=None, **arguments):
        result = build_elsewhere(
            source or store(1), cache_dir=tmp_path / name, env={**variables, "JITCACHE_LOG": "debug"}, **arguments
        )
        assert PASSWORD not in str(result) and "s3cret" not in str(result)
        return result

    return build_on


def test_machines_share_entries_and_fill_their_own_cache(shared, machine, tmp_path, toolkit_copy):
    first = machine("a", shared[0])
    nvcc = toolkit_copy(tmp_path / "cuda") / "bin/nvcc"
    second, third = machine("b", shared[0], nvcc=nvcc), machine("b", {}, nvcc=nvcc)
    assert [(r.origin, r.image, r.warnings) for r in (first, second, third)] == [
        (o, first.image, []) for o in ("compiled", "remote", "disk")
    ]


def test_a_damaged_entry_is_ignored_and_replaced(shared, machine):
    first = machine("a", shared[0])
    assert shared[1]()
    second = machine("b", shared[0])
    assert (second.origin, second.image, len(second.warnings)) == ("compiled", first.image, 1)
    assert machine("c", shared[0]).origin == "remote"


def test_read_only_never_writes_and_a_secret_ignores_the_unsigned(shared, machine):
    readonly, signed = shared[0] | {"JITCACHE_REMOTE_READONLY": 1}, shared[0] | {"JITCACHE_SECRET": "s3cret"}
    assert machine("a", readonly).origin == machine("b", shared[0]).origin == "compiled"
    unsigned = machine("c", signed)
    assert unsigned.origin == "compiled" and "not signed" in unsigned.warnings[0]
    assert machine("d", signed).origin == machine("e", readonly).origin == "remote"
    assert machine("f", signed | {"JITCACHE_SECRET": "other"}).origin == "compiled"


def test_of_many_ranks_one_compiles(redis_server, tmp_path):
    variables, client, _ = redis_server
    nvcc = wrapper(tmp_path / "nvcc", on_compile=f"echo >> {tmp_path}/compiles; sleep 2")
    ranks = [start_build(store(1), nvcc=nvcc, cache_dir=tmp_path / str(rank), env=variables) for rank in range(6)]
    assert sorted(result.origin for result in map(finish_build, ranks)) == ["compiled", *["remote"] * 5]
    assert (tmp_path / "compiles").read_text() == "\n" and len(client.keys()) == 1


TUNE = """
import os, sys, jitcache, standin.tuning
standin.tuning.emulate()
os.environ.update(JITCACHE_REMOTE=sys.argv[1], JITCACHE_CACHE_DIR=sys.argv[2])
kernel = jitcache.autotune("__global__ void add(float* y) { *y = N; }", "add", {"N": [1, 2]}, lambda *_: {"block": 1})
kernel(jitcache.gpuarray.zeros(2, "f"))
print(kernel.best, kernel.trials)
"""


def test_what_one_machine_tunes_another_does_not(redis_server, tmp_path):
    first, second = (standin.run(TUNE, redis_server[0]["JITCACHE_REMOTE"], tmp_path / name) for name in "ab")
    assert "seconds=0.0002" in first.stdout, first.stderr
    assert second.stdout == first.stdout
    assert [call["call"] for call in second.calls if call["call"] in ("graph", "load", "launch")] == ["load", "launch"]


def test_the_lease_of_a_killed_rank_runs_out(redis_server, tmp_path):
    variables, client, _ = redis_server
    nvcc = wrapper(tmp_path / "nvcc", on_compile=f"mkdir {tmp_path}/once 2>&- && {{ kill -9 $PPID; exit; }}")
    short = "import jitcache.cache.storage.servers as servers; servers.LEASE = 2\n"
    with start_build(store(1), nvcc=nvcc, cache_dir=tmp_path / "a", env=variables, prefix=short) as doomed:
        assert doomed.wait() == -signal.SIGKILL
    assert 0 < client.pttl(*client.keys("*lease*")) <= 2000
    assert build_elsewhere(store(1), nvcc=nvcc, cache_dir=tmp_path / "b", env=variables).origin == "compiled"


THREE_BUILDS = """
import warnings, jitcache
from jitcache.cache.storage import remote
failures, real = [], remote._within
def watched(seconds, action):
    try:
        return real(seconds, action)
    except Exception:
        failures.append(seconds)
        raise
remote._within = watched
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    origins = [jitcache.build(f"__global__ void k{n}() {{}}", arch=90, backend="nvrtc").origin for n in range(3)]
print(*origins, failures, *(w.message for w in caught if w.category is jitcache.CacheWarning), sep="\\n")
"""


def assert_one_failure(variables):
    done = python(THREE_BUILDS, **variables, JITCACHE_LOG="debug")
    *origins, failures, warning = done.stdout.splitlines()
    assert (origins, failures) == (["compiled"] * 3, "[2.0]") and "is not working" in warning
    assert PASSWORD not in done.stdout + done.stderr


@pytest.mark.parametrize("fault", ["stopped", "dead", "wrong password"])
def test_a_failing_redis_costs_one_timeout_and_one_warning(fault, redis_server, cache):
    variables, client, process = redis_server
    if fault == "wrong password":
        client.config_set("requirepass", "another")
    else:
        process.send_signal(signal.SIGSTOP if fault == "stopped" else signal.SIGKILL)
    assert_one_failure(variables)
    done = cli("doctor", "--json", **variables, JITCACHE_SECRET="s3cret")
    assert done.returncode == 1 and "remote" in done.stderr
    assert PASSWORD not in done.stdout + done.stderr and "s3cret" not in done.stdout


def test_a_silent_object_store_costs_one_timeout_and_one_warning(s3_server, cache):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert_one_failure(s3_server[0] | {"AWS_ENDPOINT_URL": endpoint, "JITCACHE_REMOTE": "s3://kernels/x"})


def test_any_fsspec_url_and_a_missing_client(machine, tmp_path):
    variables = {"JITCACHE_REMOTE": f"file://{tmp_path}/shared"}
    assert [machine(name, variables).origin for name in "ab"] == ["compiled", "remote"]
    result = machine(
        "c", {"JITCACHE_REMOTE": "redis://127.0.0.1:1"}, prefix="import sys; sys.modules['redis'] = None\n"
    )
    assert result.origin == "compiled" and "its redis extra" in result.warnings[0]


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:{}@host:1/0",
        "redis://:a/{}#x@host",
        "redis://host?password={}",
        "redis://host?password=a@{}",
        "rediss://host?ssl_keyfile=/a/key.pem&ssl_password={}&ssl_certfile=/a/cert.pem",
        "rediss://:a?ssl_keyfile={}&b@host",
        "s3://key:{}@bucket/x",
    ],
)
def test_no_piece_of_a_password_is_shown(url):
    url = url.format(PASSWORD)
    assert PASSWORD not in remote.redact(url) + remote._scrub(f"cannot use {url} or '{PASSWORD}'", url)


def test_a_full_redis_is_still_read(redis_server, machine, tmp_path):
    variables, client, _ = redis_server
    machine("a", variables)
    client.config_set("maxmemory", 1)
    program = f"import jitcache; print(*(jitcache.build(s, arch=90).origin for s in {[store(2), store(1)]}))"
    done = python(program, **variables, JITCACHE_CACHE_DIR=tmp_path / "b")
    assert done.stdout == "compiled remote\n" and done.stderr.count("cannot be written") == 1


def assert_shared(machine, variables, **arguments):
    results = [machine(name, variables, backend="nvrtc", **arguments) for name in "ab"]
    assert [(result.origin, result.warnings) for result in results] == [("compiled", []), ("remote", [])]


def test_redis_on_a_unix_socket(redis_server, machine, tmp_path):
    assert_shared(machine, {"JITCACHE_REMOTE": f"unix://:{PASSWORD}@/proc/self/cwd/socket"}, cwd=tmp_path)


@pytest.fixture(scope="module", params=[5, 8], ids="redis-py {}".format)
def redis_py(request):
    """The variables with which a child imports this major version of redis-py, or for the newest, a later one."""
    variables = {}
    if request.param == 5:
        folder = ROOT / ".venv/redis5"
        if not folder.is_dir():
            stop = pytest.fail if request.config.getoption("--require-services") else pytest.skip
            stop("redis-py 5 is not installed: run `make .venv/.redis5`")
        variables = {"PYTHONPATH": f"{folder}{os.pathsep}{environment()['PYTHONPATH']}"}
    major = int(python("import redis; print(redis.VERSION[0])", **variables).stdout)
    assert major == 5 if variables else major >= request.param
    return variables


@pytest.fixture
def tls_redis(redis_py, program, tmp_path, monkeypatch):
    """Starts a Redis that speaks only TLS, and gives the variables that name it with the options of the URL.

    The working folder has the authority's `ca.pem`, another's `other.pem`, and a client's `client.pem` and `client.key`.
    """
    monkeypatch.chdir(tmp_path)
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other.pem")

    def issue(owner, name):
        certificate = authority.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(f"{owner}.pem")
        certificate.private_key_pem.write_to_path(f"{owner}.key")

    def start(name="127.0.0.1", mutual=False, **options):
        issue("server", name)
        (port,) = free_ports(1)
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--save", ""]
        command += ["--tls-cert-file", "server.pem", "--tls-key-file", "server.key", "--tls-ca-cert-file", "ca.pem"]
        command += ["--tls-auth-clients", "yes" if mutual else "no", "--requirepass", PASSWORD]
        servers.enter_context(server(command, port, tmp_path))
        return redis_py | {"JITCACHE_REMOTE": f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?{urlencode(options, safe='/')}"}

    issue("client", "builder.test")
    with contextlib.ExitStack() as servers:
        yield start


@pytest.mark.parametrize(
    "setup",
    [
        {"ssl_ca_certs": "ca.pem"},
        {"ssl_ca_certs": "ca.pem", "mutual": True, "ssl_certfile": "client.pem", "ssl_keyfile": "client.key"},
        {"ssl_ca_certs": "ca.pem", "name": "other.test", "ssl_check_hostname": "false"},
        {"ssl_cert_reqs": "none"},
    ],
    ids=["authority", "client certificate", "any name", "any certificate"],
)
def test_tls_shares_a_build(setup, tls_redis, machine):
    assert_shared(machine, tls_redis(**setup))


def test_tls_trusts_the_authorities_of_the_system(tls_redis, machine):
    assert_shared(machine, tls_redis() | {"SSL_CERT_FILE": "ca.pem"})


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({}, "certificate verify failed"),
        ({"ssl_ca_certs": "other.pem"}, "certificate verify failed"),
        ({"ssl_ca_certs": "ca.pem", "name": "other.test"}, "certificate is not valid for '127.0.0.1'"),
        ({"ssl_ca_certs": "/no/ssl/ca.pem"}, "ssl_ca_certs names /no/ssl/ca.pem, which cannot be read"),
        # With TLS 1.3 the server refuses after the handshake, so the client may see its alert or only a reset.
        ({"ssl_ca_certs": "ca.pem", "mutual": True}, "ConnectionError"),
    ],
    ids=["no authority", "another authority", "another name", "missing file", "no client certificate"],
)
def test_a_refused_tls_connection_costs_one_warning(setup, reason, tls_redis, cache):
    done = python(THREE_BUILDS, **tls_redis(**setup), JITCACHE_LOG="debug")
    *origins, _, warning = done.stdout.splitlines()
    assert origins == ["compiled"] * 3
    assert "rediss://***@127.0.0.1" in warning and "is not working" in warning and reason in warning
    assert PASSWORD not in done.stdout + done.stderr


@pytest.mark.parametrize("rights", ["+@all -@scripting", "+@connection +get +set +strlen"])
def test_a_restricted_redis_user(rights, redis_server, machine):
    variables, client, _ = redis_server
    client.execute_command("ACL", "SETUSER", "builder", "on", f">{PASSWORD}", "~jitcache:*", *rights.split())
    assert_shared(machine, {"JITCACHE_REMOTE": variables["JITCACHE_REMOTE"].replace("//:", "//builder:")})


@pytest.mark.parametrize(("expiry", "readonly"), [(None, 0), (86400, 0), (None, 1)])
def test_a_lease_that_would_not_run_out_is_ignored(expiry, readonly, redis_server, machine):
    variables, client, _ = redis_server
    client.set(f"jitcache:v1:lease:{machine('a', {}, backend='nvrtc').key}", "stuck", ex=expiry)
    result = machine("b", variables | {"JITCACHE_REMOTE_READONLY": readonly}, backend="nvrtc", timeout=60)
    assert (result.error, result.origin) == (None, "compiled")


def test_a_frozen_remote_takes_at_most_half_of_a_builds_time(redis_server, cache):
    variables, _, process = redis_server
    process.send_signal(signal.SIGSTOP)
    program = THREE_BUILDS.replace('backend="nvrtc"', 'backend="nvrtc", timeout=3.9')
    *origins, failures, _ = python(program, **variables).stdout.splitlines()
    assert origins == ["compiled"] * 3 and float(failures.strip("[]")) < 1.95


def test_a_build_that_is_short_of_time_does_not_turn_the_remote_off(redis_server, machine, cache):
    variables = redis_server[0]
    key = machine("a", variables).key
    program = f"""if True:
        import redis
        from jitcache.cache.storage.remote import connect
        from jitcache.core.deadline import Deadline
        remote = connect({variables["JITCACHE_REMOTE"]!r}, False, None)
        redis.Redis.from_url({variables["JITCACHE_REMOTE"]!r}).client_pause(600)
        print(remote.get({key!r}, Deadline(0.001)), bool(remote.get({key!r}, Deadline())))"""
    done = python(program)
    assert (done.stdout, done.stderr) == ("None True\n", "")


def test_an_s3_role_that_may_not_list(s3_server, machine, tmp_path):
    variables = s3_server[0] | {"JITCACHE_REMOTE": f"s3://kernels/{tmp_path.name}"}
    assert_shared(machine, variables | {"AWS_ACCESS_KEY_ID": "unlisted"})
    (warning,) = machine("c", variables | {"AWS_ACCESS_KEY_ID": "nobody"}, backend="nvrtc").warnings
    assert "is not working" in warning


class ForbidsMissingKeys(http.server.BaseHTTPRequestHandler):
    """Answers as Amazon's S3 does to a role without ListBucket."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.server.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, b"")

    def do_GET(self):
        found = self.server.objects.get(self.path)
        self.answer(200 if found else 403, found or b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


def test_an_s3_that_forbids_missing_keys(s3_server, machine):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ForbidsMissingKeys) as stub:
        stub.objects = {}
        threading.Thread(target=stub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{stub.server_port}"
        assert_shared(machine, s3_server[0] | {"AWS_ENDPOINT_URL": endpoint, "JITCACHE_REMOTE": "s3://kernels/x"})
        stub.shutdown()


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_ftp_whose_folder_does_not_exist(chain, machine, tmp_path):
    (port,) = free_ports(1)
    (tmp_path / "ftp").mkdir()
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-w", "-u", "me", "-P", PASSWORD]
    with server(command, port, tmp_path / "ftp"):
        assert_shared(machine, {"JITCACHE_REMOTE": f"{chain}ftp://me:{PASSWORD}@127.0.0.1:{port}/new/folder"})


@pytest.mark.parametrize("chain", ["simplecache", "filecache"])
def test_chained_urls(chain, s3_server, machine, tmp_path):
    assert_shared(machine, s3_server[0] | {"JITCACHE_REMOTE": f"{chain}::s3://kernels/{tmp_path.name}"})
    assert_shared(machine, {"JITCACHE_REMOTE": f"{chain}::file://{tmp_path}/shared"}, source=store(2))
