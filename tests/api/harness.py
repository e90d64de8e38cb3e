"""A real service in a temporary folder, and generated clients for it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import grpc
from forebay.v1 import attach_pb2, config_pb2, control_pb2
from google.protobuf import json_format, message_factory
from service_process import ServiceProcess

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ["FOREBAY_BIN"]
# Only a test that fails waits this many seconds.
PATIENCE = 60
METHODS = {
    method.name: method
    for module in (attach_pb2, config_pb2, control_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
ACCESS = "[access]\nadmins = ['admin']\nviewers = ['viewer']\n"
TLS = ["--tls-cert=tls/service.pem", "--tls-key=tls/service.key", "--tls-ca=tls/ca.pem"]


def eventually(what, probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return found


def skip(reason):
    print(f"\nskipped: {reason}", file=sys.stderr)
    raise unittest.SkipTest(reason)


def need(program):
    if not shutil.which(program):
        skip(f"the API tests that take {program}, which is not installed")


def volume(name, tenant="t", backend="ram:", rest="cipher = 'none'"):
    fields = f"tenant = '{tenant}'\nbackend = '{backend}'\nsize = '1MiB'\n{rest}"
    return f"[volumes.{name}]\n{fields}\n"


def as_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


class Client:
    """Has each method of forebay.v1, which takes its request's fields."""

    def __init__(self, channel):
        self.channel = channel

    def __getattr__(self, name):
        method = METHODS[name]
        service = method.containing_service
        module = service.file.name.replace("/", ".").replace(".proto", "_pb2_grpc")
        stubs = __import__(module, fromlist=["*"])
        call = getattr(getattr(stubs, f"{service.name}Stub")(self.channel), name)
        request = message_factory.GetMessageClass(method.input_type)
        return lambda **fields: call(request(**fields), timeout=PATIENCE)


class Service(ServiceProcess):
    """It has a key in k.key, and certificates in tls/ for the tenants t and u."""

    def __init__(self, test):
        super().__init__([BINARY], Path(tempfile.mkdtemp(prefix="forebay-")))
        self.test = test
        test.addCleanup(shutil.rmtree, self.folder)
        test.addCleanup(self.kill)
        self.run("key", "new", "k.key")
        self.run("cert", "new", "tls", "--tenant=t", "--tenant=u")

    def start(self, document=None, *flags):
        if document is not None:
            (self.folder / "start.toml").write_text(document)
            flags = ("--apply=start.toml", *flags)
        self.serve("--control=127.0.0.1:0", "--metrics=127.0.0.1:0", *TLS, *flags)
        status = self.json("status")
        self.address = status["control_addresses"][0]
        self.metrics = status["metrics_address"]
        return self

    def client(self, holder=None):
        """A connection of its own: over TLS with that holder's certificate, or else over the socket."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if holder is None:
            channel = grpc.insecure_channel(f"unix:{self.socket}", options)
        else:
            names = ["ca.pem", f"{holder}.key", f"{holder}.pem"]
            files = [(self.folder / "tls" / name).read_bytes() for name in names]
            credentials = grpc.ssl_channel_credentials(*files)
            channel = grpc.secure_channel(self.address, credentials, options)
        self.test.addCleanup(channel.close)
        return Client(channel)

    def audit(self):
        lines = (self.folder / "state/audit.log").read_text().splitlines()
        return [json.loads(line) for line in lines]


def attempt(*command, **options):
    options.update(capture_output=True, text=True, timeout=PATIENCE)
    return subprocess.run(command, check=False, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


class Case(unittest.TestCase):
    maxDiff = None

    def refused(self, code, words, call, **fields):
        with self.assertRaises(grpc.RpcError) as caught:
            call(**fields)
        error = caught.exception
        self.assertEqual(error.code().name, code, error.details())
        self.assertIn(words, error.details())
