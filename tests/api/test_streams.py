"""The streams of events and of statistics."""

from harness import Case, Service, volume


class Streams(Case):
    def test_events_tell_of_changes_health_and_attachments(self):
        service = Service(self).start("[tenants.t]")
        client = service.client()
        events = client.WatchEvents()
        first = next(events)
        self.assertEqual((first.WhichOneof("event"), first.generation), ("started", 1))

        document = "[tenants.t]\n" + volume("v", rest="key = 'file:late.key'")
        client.Apply(document=document.encode(), folder=str(service.folder))
        event = next(events)
        changes = [(it.action, it.kind, it.name) for it in event.configuration.changes]
        self.assertEqual((changes, event.generation), ([("add", "volume", "v")], 2))
        (locked,) = next(events).health.objects
        self.assertEqual((locked.name, locked.health), ("v", "failed"))
        self.assertIn("late.key", locked.reason)
        service.run("key", "new", "late.key")
        self.assertEqual(next(events).health.objects[0].health, "healthy")

        service.run("put", "v", "k.key")
        started, ended = next(events).attachment, next(events).attachment
        self.assertEqual((started.ended, ended.ended), (False, True))
        size = (service.folder / "k.key").stat().st_size
        self.assertEqual(ended.attachment.staged_bytes, size)

    def test_statistics_follow_the_traffic(self):
        service = Service(self).start("[tenants.t]\n" + volume("v"))
        samples = service.client().WatchStatistics(interval_nanos=10**8)
        self.assertEqual(next(samples).tenants[0].counters.written_bytes, 0)
        (service.folder / "data").write_bytes(bytes(8192))
        service.run("put", "v", "data")
        sample = next(it for it in samples if it.tenants[0].counters.metadata_ops)
        self.assertEqual(sample.tenants[0].counters.written_bytes, 8192)
        self.assertEqual(sample.volumes[0].backend_written_bytes, 8192)

    def test_streams_have_limits(self):
        client = Service(self).start().client()
        self.refused("INVALID_ARGUMENT", "100 ms", lambda: next(client.WatchStatistics(interval_nanos=1)))
        streams = [client.WatchEvents() for _ in range(32)]
        for stream in streams:
            next(stream)
        self.refused("RESOURCE_EXHAUSTED", "streams", lambda: next(client.WatchEvents()))
