"""grpcurl, which knows the API by reflection alone."""

import json

from harness import ACCESS, METHODS, PATIENCE, Case, Service, attempt, eventually, need, run

GRPCURL = ["grpcurl", f"-connect-timeout={PATIENCE}"]


class Grpcurl(Case):
    def setUp(self):
        need("grpcurl")
        self.service = Service(self).start(ACCESS)
        self.tls = self.service.folder / "tls"

    def as_holder(self, holder):
        files = [
            f"-cacert={self.tls}/ca.pem",
            f"-cert={self.tls}/{holder}.pem",
            f"-key={self.tls}/{holder}.key",
        ]
        return [*files, self.service.address]

    def test_it_manages_the_service_over_the_socket_and_over_tls(self):
        socket = ["-plaintext", f"unix://{self.service.socket}"]
        for name, target in [("a", socket), ("b", self.as_holder("admin"))]:
            listed = run(*GRPCURL, *target, "list").split()
            self.assertLessEqual({it.containing_service.full_name for it in METHODS.values()}, set(listed))
            tenant = json.dumps({"tenant": {"name": name, "service_class": "SERVICE_CLASS_BULK"}})
            run(*GRPCURL, "-d", tenant, *target, "forebay.v1.ConfigService/CreateTenant")
            self.assertIn(f'[tenants.{name}]\nclass = "bulk"', self.service.run("export"))
            health = run(*GRPCURL, "-d", '{"service": "storage"}', *target, "grpc.health.v1.Health/Check")
            self.assertEqual(json.loads(health), {"status": "SERVING"})

    def test_tcp_takes_a_certificate_with_the_role(self):
        method = "forebay.v1.ConfigService/CreatePool"
        pool = ["-d", '{"pool": {"name": "p"}}']
        self.assertIn("PermissionDenied", attempt(*GRPCURL, *pool, *self.as_holder("viewer"), method).stderr)

        def is_turned_away():
            for flag in "-plaintext", f"-cacert={self.tls}/ca.pem":
                # It goes on trying until this time is up, which may be before its first handshake.
                done = attempt("grpcurl", "-connect-timeout=2", *pool, flag, self.service.address, method)
                self.assertNotEqual(done.returncode, 0)
            return ("connect", "denied") in [(it["action"], it["outcome"]) for it in self.service.audit()]

        eventually("a handshake is refused", is_turned_away)
        self.assertNotIn("pools", self.service.run("export"))
