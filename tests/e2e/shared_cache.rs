//! Services that share one cache on a storage node.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use forebay_calls::{Call, Group, MIN_REPLY_BYTES, Placement, Reply};
use forebay_catalogue::{Cache, Disk, Error, Identity, Key};
use forebay_gpu_client::{Client, HostVolume, Lanes, Launcher, Options};
use rustix::process::Signal;

use crate::harness::shared_cache::{fields, host, node, sharer};
use crate::harness::{Service, document, eventually};
use crate::host::{HOST_NQN, path};

const IN_RAM: &str = "backend = 'ram:'; size = '16MiB'";
const IN_A_FILE: &str = "backend = 'file:kv.img'; size = '16MiB'";
/// It is no whole number of chunks.
const BLOCK_BYTES: usize = 150_000;

/// An engine on one host. Its blocks go by numbers.
struct Engine {
    disk: Arc<HostVolume>,
    cache: Cache,
}

fn block(number: u8) -> Vec<u8> {
    format!("plain text {number:03}\n").repeat(BLOCK_BYTES / 15).into()
}

impl Engine {
    fn on(service: &Service, model: &str) -> Self {
        let client =
            Client::attach(service.socket().to_str().unwrap(), "t", Options::default().lanes(Lanes::Cpu));
        let client = client.unwrap();
        let launcher = Arc::new(Launcher::new(&client).unwrap());
        let disk = Arc::new(HostVolume::new(launcher, client.volume("data").unwrap()).unwrap());
        let cache = Cache::open(disk.clone(), &Identity::new(model, "", BLOCK_BYTES as u64), false).unwrap();
        Self { disk, cache }
    }

    fn keys(&self, numbers: impl IntoIterator<Item = u8>) -> Vec<Key> {
        numbers.into_iter().map(|number| self.cache.key(&[number])).collect()
    }

    fn lookup(&self, numbers: impl IntoIterator<Item = u8>) -> usize {
        self.cache.lookup(&self.keys(numbers)).unwrap()
    }

    /// Writes each block from its end, in pieces that cut through chunks, and calls `meanwhile` before it publishes.
    fn put_around(&self, numbers: impl IntoIterator<Item = u8> + Clone, meanwhile: impl FnOnce()) {
        let put = self.cache.put(&self.keys(numbers.clone())).unwrap();
        for (number, draft) in numbers.into_iter().zip(put.drafts()) {
            let (Some(draft), bytes) = (draft, block(number)) else { continue };
            let pieces = bytes.chunks(35_000).enumerate().rev();
            let parts: Vec<_> = pieces.map(|(index, piece)| (*draft, index as u64 * 35_000, piece)).collect();
            self.disk.write_objects(&parts).unwrap();
        }
        meanwhile();
        put.publish().unwrap();
    }

    fn put(&self, numbers: impl IntoIterator<Item = u8> + Clone) {
        self.put_around(numbers, || {});
    }

    /// Whether the block can be restored. If it can, it must be right, as a whole and in part.
    fn restores(&self, number: u8) -> bool {
        let get = match self.cache.get(&self.keys([number])) {
            Err(Error::Missing(0)) => return false,
            get => get.unwrap(),
        };
        [0..BLOCK_BYTES, 5000..9001].into_iter().all(|range| {
            let mut bytes = vec![0; range.len()];
            match self.disk.read_object(get.objects()[0], range.start as u64, &mut bytes) {
                Ok(()) => assert!(bytes == block(number)[range], "block {number}"),
                Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::NotFound, "{error}"),
            }
            bytes[0] != 0
        })
    }
}

fn used_bytes(node: &Service) -> u64 {
    node.volume("kv")["store"]["used_bytes"].as_u64().unwrap()
}

#[test]
fn two_hosts_hit_each_others_blocks_and_the_node_sees_neither_bytes_nor_keys() {
    let mut node = node(IN_A_FILE);
    let hosts = [sharer(&node), sharer(&node)];
    let [one, other] = hosts.each_ref().map(|host| Engine::on(host, "llama"));
    one.put(0..5);
    other.put(0..8);
    assert_eq!([one.lookup(0..10), other.lookup(0..10)], [8, 8]);
    assert!((0..8).all(|number| one.restores(number) && other.restores(number)));
    assert_eq!((one.cache.stored().unwrap(), one.restores(8)), (8, false));
    let counted = &hosts[0].volume("data")["store"];
    assert_eq!((&counted["hits"], &counted["misses"]), (&8.into(), &2.into()));

    let stranger = host(&node);
    fs::remove_file(stranger.path("k.key")).unwrap();
    stranger.run(&["key", "new", "k.key"]).ok();
    stranger.apply(&document(&[("data", &fields(&node))])).ok();
    assert_eq!(Engine::on(&stranger, "llama").lookup(0..10), 0);

    node.stop();
    let image = fs::read(node.path("kv.img")).unwrap();
    let holds = |bytes: &[u8]| memchr::memmem::find(&image, bytes).is_some();
    assert!(image.iter().filter(|byte| **byte != 0).count() > 7 * BLOCK_BYTES);
    assert!(!holds(b"plain text") && !one.keys(0..8).iter().any(|key| holds(key.as_bytes())));
}

#[test]
fn hosts_go_on_with_misses_while_the_node_is_down_and_hit_again_when_it_is_back() {
    let mut node = node(IN_A_FILE);
    let mut hosts = [sharer(&node), sharer(&node)];
    let one = Engine::on(&hosts[0], "llama");
    one.put(0..3);
    one.cache.flush().unwrap();
    one.put_around(0..4, || node.kill());
    one.put(0..5);
    assert_eq!((one.lookup(0..5), one.restores(0)), (0, false));
    // Blocks that it left behind would come back.
    assert!(one.cache.clear().unwrap_err().to_string().contains("cannot be reached"));

    hosts[1].kill();
    hosts[1].start_with(&["--host-nqn", HOST_NQN]);
    let other = Engine::on(&hosts[1], "llama");
    assert_eq!(other.lookup(0..5), 0);
    let status = hosts[1].volume("data");
    assert_eq!((&status["state"], &status["health"]), (&"online".into(), &"degraded".into()));
    assert!(status["reason"].as_str().unwrap().contains("only misses"), "{status}");

    node.start();
    hosts.iter().for_each(Service::wait_until_healthy);
    assert_eq!(other.lookup(0..5), 3);
    other.put(0..5);
    assert!((0..5).all(|number| one.restores(number)));
}

#[test]
fn a_node_that_freezes_or_comes_back_empty_costs_only_misses() {
    let mut node = node(IN_RAM);
    let service = sharer(&node);
    let engine = Engine::on(&service, "llama");
    engine.put(0..3);
    node.signal(Signal::STOP);
    assert!(!engine.restores(0));
    node.kill();
    node.start();
    service.wait_until_healthy();
    assert_eq!(engine.lookup(0..3), 0);
    engine.put(0..3);
    assert!((0..3).all(|number| engine.restores(number)));
}

/// A call as a client sends it, and sends it again when it resumes.
fn send(engine: &Engine, call: &Call) -> Result<Reply, forebay_calls::Error> {
    let mut payload = call.encode();
    let call_bytes = payload.len();
    payload.resize(call_bytes + MIN_REPLY_BYTES, 0);
    engine.disk.call(&mut payload, call_bytes).unwrap();
    Reply::decode(&payload[call_bytes..]).unwrap()
}

fn reserve(key: Key, draft: Key) -> Call {
    Call::Reserve { hold: 1, group: Group::NONE, size_bytes: 0, values: vec![(key, draft)] }
}

#[test]
fn a_put_that_is_resumed_after_a_restart_of_its_service_is_not_refused() {
    let node = node(IN_RAM);
    let mut service = sharer(&node);
    let engine = Engine::on(&service, "llama");
    let call = reserve([1; 16].into(), [2; 16].into());
    assert_eq!(send(&engine, &call), Ok(Reply::Reserved(vec![Placement::Drafted])));
    service.kill();
    service.start_with(&["--host-nqn", HOST_NQN]);
    assert_eq!(send(&engine, &call), Ok(Reply::Reserved(vec![Placement::Drafted])));
}

#[test]
fn of_two_hosts_that_store_a_key_if_it_is_absent_only_one_succeeds() {
    const IF_ABSENT: u16 = 2;
    let node = node(IN_RAM);
    let hosts = [sharer(&node), sharer(&node)];
    let engines = hosts.each_ref().map(|host| Engine::on(host, "llama"));
    for round in 1..30 {
        let (key, draft) = (Key::from([round; 16]), Key::from([round + 100; 16]));
        engines.iter().for_each(|engine| drop(send(engine, &reserve(key, draft)).unwrap()));
        let commit = &Call::Commit { draft, key, options: IF_ABSENT };
        let outcomes = std::thread::scope(|scope| {
            engines
                .each_ref()
                .map(|engine| scope.spawn(move || send(engine, commit)))
                .map(|it| it.join().unwrap())
        });
        assert!(
            outcomes.contains(&Ok(Reply::Done)) && outcomes.contains(&Err(forebay_calls::Error::KeyExists))
        );
    }
}

#[test]
fn a_new_key_starts_an_empty_cache_under_an_attached_client() {
    let node = node(IN_RAM);
    let service = sharer(&node);
    let engine = Engine::on(&service, "llama");
    engine.put(0..2);
    service.run(&["key", "new", "new.key"]).ok();
    service.apply(&service.export().replace("k.key", "new.key")).ok();
    assert_eq!(engine.lookup(0..2), 0);
    engine.put(0..2);
    assert!(engine.restores(1));
}

#[test]
fn a_service_follows_the_size_of_its_node() {
    let node = node(IN_RAM);
    let service = sharer(&node);
    node.apply(&node.export().replace("16MiB", "48MiB")).ok();
    eventually("it has grown", || (service.volume("data")["size_bytes"] == 48 << 20).then_some(()));
}

#[test]
fn a_put_outlasts_the_loss_of_one_path() {
    let node = node(IN_RAM);
    let service = host(&node);
    let paths = [0, 1].map(|listener| path(&node, listener, "t", 1));
    let both = format!("kind = 'cache'; backend = {paths:?}; key = 'file:k.key'");
    service.apply(&document(&[("data", &both)])).ok();
    let engine = Engine::on(&service, "llama");
    let one_listener = node.export().replace("\"nvme+tcp://127.0.0.2:0\"", "").replace(", ]", "]");
    engine.put_around(0..4, || {
        node.apply(&one_listener).ok();
        assert_eq!(node.status()["listeners"].as_array().unwrap().len(), 1);
    });
    assert!((0..4).all(|number| engine.restores(number)));
}

#[test]
fn a_value_that_is_damaged_on_the_node_is_a_miss_and_can_be_stored_again() {
    let node = node(IN_A_FILE);
    let service = sharer(&node);
    let engine = Engine::on(&service, "llama");
    let file = fs::File::options().read(true).write(true).open(node.path("kv.img")).unwrap();
    let is_sealed = |chunk: &[u8]| chunk.iter().filter(|byte| **byte == 0).count() < 100;
    // First a chunk of the data, and then the trailer that follows the last one.
    for (number, chunks_on) in [(0, 1), (1, BLOCK_BYTES.div_ceil(4096))] {
        let before = fs::read(node.path("kv.img")).unwrap();
        engine.put([number]);
        let after = fs::read(node.path("kv.img")).unwrap();
        let mut chunks = before.chunks(4096).zip(after.chunks(4096));
        let first = chunks.position(|(old, new)| old != new && is_sealed(new)).unwrap();
        let at = (first + chunks_on) * 4096 + 40;
        file.write_all_at(&[!after[at]], at as u64).and_then(|()| file.sync_all()).unwrap();
        assert_eq!(
            (engine.lookup([number]), engine.restores(number), engine.lookup([number])),
            (1, false, 0)
        );
        engine.put([number]);
        assert!(engine.restores(number));
    }
    assert_eq!(service.volume("data")["device_counters"]["damaged_values"], 2);
    assert!(service.log().contains("damaged or forged"));
}

#[test]
fn clearing_evictions_and_pins_reach_across_hosts() {
    let node = node("backend = 'ram:'; size = '2MiB'");
    let hosts = [sharer(&node), sharer(&node)];
    let [one, other] = hosts.each_ref().map(|host| Engine::on(host, "llama"));
    let gemma = Engine::on(&hosts[1], "gemma");
    one.put(0..2);
    gemma.put(0..2);
    other.cache.clear().unwrap();
    assert_eq!([one.lookup(0..2), gemma.lookup(0..2)], [0, 2]);

    let next = one.cache.evictions(None).unwrap().next;
    one.put(0..2);
    one.cache.pin(&one.keys([0])).unwrap();
    let capacity = other.cache.capacity().unwrap() as u8;
    other.put(100..200);
    assert_eq!((one.lookup(0..2), other.lookup(100..200)), (1, usize::from(capacity) - 1));
    let evicted = one.cache.evictions(Some(next)).unwrap();
    assert!(!evicted.has_gap && evicted.keys.contains(&one.keys([1])[0]));
}

#[test]
fn the_drafts_that_a_client_leaves_behind_are_reclaimed_on_the_node() {
    let node = node(IN_RAM);
    let service = sharer(&node);
    let engine = Engine::on(&service, "llama");
    send(&engine, &reserve([1; 16].into(), [2; 16].into())).unwrap();
    assert!(used_bytes(&node) > 0);
    drop(engine);
    eventually("the node has its space back", || (used_bytes(&node) == 0).then_some(()));
}

#[test]
fn what_a_shared_cache_cannot_be_or_do_is_refused_with_the_remedy() {
    let node = node(IN_RAM);
    let service = host(&node);
    let backend = format!("backend = '{}'", path(&node, 0, "t", 1));
    let shared = fields(&node);
    for (fields, words) in [
        (format!("{backend}; key = 'file:k.key'"), "write `kind = \"cache\"`"),
        (format!("{backend}; kind = 'cache'; cipher = 'none'"), "give a `key`"),
        (format!("{shared}; size = '1MiB'"), "sets its size"),
    ] {
        service.apply(&document(&[("data", &fields)])).refused(&["another service's cache", words]);
    }
    service.apply(&document(&[("data", "backend = 'file:own.img'; size = '1MiB'; key = 'file:k.key'")])).ok();
    service
        .apply(&document(&[("data", &shared)]))
        .refused(&["take the place of the volume's data", "--confirm data"]);
    service.confirm(&document(&[("data", &shared)]), "data").ok();

    service.apply(&document(&[("data", &shared.replace("'cache'", "'blocks'"))])).refused(&["to share it"]);
    service.put_text("data", 0, "raw").refused(&["store"]);
    service.get_text("data", 0, 3).refused(&["store"]);
    service.run(&["files", "put", "data", "text"]).refused(&["cache"]);
    service.run(&["format", "data", "--yes"]).refused(&["shared cache"]);
    service.run(&["scrub", "data"]).refused(&["shared cache"]);
    service.wait_until_healthy();
}
