"""SIGKILL at system calls with which an apply changes its files, and the recovery that the manual gives."""

import re
import shutil
import signal
import sys
import tomllib
from collections import Counter
from pathlib import Path

from harness import Case, Service, attempt, eventually, need, skip, volume

KEY = "key = 'file:k.key'"
OLD = "[tenants.t]\n" + volume("kept", backend="file:kept.img", rest=KEY) + volume("dropped")
NEW = "[tenants.t]\nweight = 2\n" + volume("kept", backend="file:kept.img", rest=KEY).replace("1MiB", "2MiB")
NEW += volume("added", backend="file:added.img", rest=KEY)
FILES = ["state", "state/state.json.new", "state/audit.pending", "state/audit.log", "kept.img", "added.img"]
CALLS = "openat,write,ftruncate,fsync,fdatasync,rename,renameat,unlink,unlinkat"
CAP_SYS_PTRACE = 1 << 19


class Crashes(Case):
    def setUp(self):
        need("strace")
        # The service forbids dumps, so only a privileged tracer can read its paths.
        capabilities = int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
        if not capabilities & CAP_SYS_PTRACE or attempt("strace", "true").returncode != 0:
            skip("killing an apply at its system calls, since that takes CAP_SYS_PTRACE")
        self.service = service = Service(self).start(OLD)
        self.folder = service.folder
        (self.folder / "new.toml").write_text(NEW)
        service.run("put", "kept", "k.key")
        service.process.terminate()
        self.assertEqual(service.process.wait(), 0)
        shutil.copytree(self.folder / "state", self.folder / "saved")
        shutil.copy(self.folder / "kept.img", self.folder / "saved.img")

    def apply_traced(self, files, *options):
        """Applies the new document to the old state, and tells whether the service lived."""
        folder, service = self.folder, self.service
        service.kill()
        shutil.rmtree(folder / "state")
        shutil.copytree(folder / "saved", folder / "state")
        shutil.copy(folder / "saved.img", folder / "kept.img")
        (folder / "added.img").unlink(missing_ok=True)
        paths = [f"--trace-path={folder / name}" for name in files]
        # As a grandchild, the tracer leaves the service's process ID to us.
        tracer = ["strace", "-D", "-fy", "-o", "trace", f"--trace={CALLS}", *paths, *options]
        service.launch("--apply=new.toml", under=tracer)
        eventually("it is up or dead", lambda: service.is_listening() or service.process.poll())
        lived = service.process.poll() is None
        service.kill()
        self.assertEqual(service.process.returncode, -signal.SIGKILL)
        return lived

    def test_a_kill_leaves_the_old_or_the_new_configuration(self):
        self.assertTrue(self.apply_traced(FILES))
        trace = (self.folder / "trace").read_text()
        # strace counts each thread's calls on their own.
        calls = Counter(re.findall(rf'^(\d+) +(\w+)\(.*?["<]{self.folder}/(.+?)[">]', trace, re.MULTILINE))
        points = {(name, call, nth + 1) for (_, call, name), count in calls.items() for nth in range(count)}
        outcomes = Counter()
        for name, call, nth in sorted(points):
            with self.subTest(file=name, call=call, nth=nth):
                if self.apply_traced([name], f"--inject={call}:signal=KILL:when={nth}"):
                    # A later call may fall to another thread this time, and nothing waits for the log's sync.
                    self.assertTrue(nth > 1 or (name, call) == ("state/audit.log", "fdatasync"), "no kill")
                else:
                    outcomes[self.check_recovery()] += 1
        self.assertTrue(outcomes[1] >= 5 and outcomes[2] >= 3, (outcomes, points))
        landed = f"{outcomes.total()} of {len(points)} kills landed"
        print(f"\n{landed}, and {outcomes[1]} left the old configuration", file=sys.stderr)

    def check_recovery(self):
        service = self.service.start()
        client = service.client()
        export = client.Export()
        document = tomllib.loads(export.document)
        found = (set(document["volumes"]), document["volumes"]["kept"]["size"], document["tenants"]["t"])
        expected = {1: ({"kept", "dropped"}, "1MiB", {}), 2: ({"kept", "added"}, "2MiB", {"weight": 2})}
        self.assertEqual(found, expected[export.generation])
        self.assertEqual(client.Status().health, "healthy")
        logged = [it["details"]["generation"] for it in service.audit() if it["outcome"] == "done"]
        self.assertEqual(logged, list(range(1, export.generation + 1)))

        # As docs/operations.md says of a file that the killed apply had begun to make.
        added = self.folder / "added.img"
        if added.exists() and added.stat().st_size == 0:
            added.unlink()
        service.run("apply", "new.toml")
        if export.generation == 1 and client.Status().volumes[0].state == "unformatted":
            service.run("format", "added", "--yes")
        self.assertEqual(client.Status().health, "healthy")
        key = (self.folder / "k.key").read_text()
        self.assertEqual(service.run("get", "kept", "-", f"--length={len(key)}"), key)
        client.channel.close()
        service.kill()
        return export.generation
