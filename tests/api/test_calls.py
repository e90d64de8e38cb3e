"""Calls that wait, pile up, or reach no method."""

import socket
import threading

import grpc
from forebay.v1 import config_pb2, control_pb2

from harness import ACCESS, PATIENCE, Case, Service, eventually, volume

CREATE_POOL = "/forebay.v1.ConfigService/CreatePool"
POOL = config_pb2.CreatePoolRequest(pool={"name": "p"}).SerializeToString()
GATE = "touch waiting; while [ -e waiting ]; do sleep 0.05; done; cat k.key"


class Calls(Case):
    def setUp(self):
        self.service = Service(self).start(ACCESS + "[tenants.t]\n")

    def last_entry(self):
        entry = self.service.audit()[-1]
        return entry["action"], entry["outcome"]

    def test_a_request_that_is_held_back_does_not_outlast_the_role(self):
        admin, revoked = self.service.client("admin"), threading.Event()
        self.addCleanup(revoked.set)

        def held_back(message):
            revoked.wait()
            yield message

        calls = [
            admin.channel.stream_unary(method).future(held_back(message), timeout=PATIENCE)
            for method, message in [(CREATE_POOL, POOL), ("/forebay.v1.ControlService/Export", b"")]
        ]
        admin.Status()
        self.service.client().UpdateSettings(settings={})
        revoked.set()
        for call in calls:
            self.refused("PERMISSION_DENIED", "has no role", call.result)

    def test_a_change_that_waits_for_its_key_does_not_outlast_the_role(self):
        folder, admin = self.service.folder, self.service.client("admin")
        (folder / "gate").write_text(GATE)
        document = ACCESS + "[tenants.t]\n" + volume("v", rest="key = 'exec:sh gate'")
        request = control_pb2.ApplyRequest(document=document.encode(), folder=str(folder))
        apply = admin.channel.unary_unary("/forebay.v1.ControlService/Apply")
        waiting = apply.future(request.SerializeToString(), timeout=PATIENCE)
        eventually("the key command runs", (folder / "waiting").exists)
        self.service.client().UpdateSettings(settings={})
        (folder / "waiting").unlink()
        self.refused("PERMISSION_DENIED", "has no role", waiting.result)
        self.assertEqual(self.last_entry()[1], "denied")
        self.assertNotIn("admin", self.service.run("export"))

    def test_a_party_has_64_calls_at_a_time_beside_those_that_attach(self):
        first, second = self.service.client("admin"), self.service.client("admin")
        watch = first.channel.unary_stream("/grpc.health.v1.Health/Watch")
        streams = [watch(b"") for _ in range(64)]
        for stream in streams:
            next(stream)
        self.refused("RESOURCE_EXHAUSTED", "calls", second.Status)
        second.Namespaces(tenant="t")
        self.service.client("viewer").Status()
        streams[0].cancel()
        status = second.channel.unary_unary("/forebay.v1.ControlService/Status")
        eventually("the caller has room for a call", lambda: status.future(b"").code() == grpc.StatusCode.OK)

    def test_what_reaches_no_method_is_audited(self):
        channel = self.service.client().channel
        for code, method, message in [
            ("INTERNAL", CREATE_POOL, b"\xff"),
            ("UNIMPLEMENTED", "/forebay.v1.AttachService/Other", b""),
            ("UNIMPLEMENTED", "/other.Service/Other", b""),
        ]:
            self.refused(code, "", channel.unary_unary(method), request=message, timeout=PATIENCE)
            self.assertEqual(self.last_entry(), (method, "refused"))
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(self.service.socket.with_suffix(".link")))
            link.sendall(bytes(16))
            self.assertIn(b"unknown", link.recv(100))
        self.assertEqual(self.last_entry(), ("link", "denied"))
