//! What engines do with a cache. All clients share its keys, and a prefix is the keys of one chain in their order.

use forebay_calls::{Call, Error, Group, Key, Placement, Reply};

use super::client::Client;
use super::contents::numbered;
use super::values;
use super::world::{Offer, World};

const GROUP: Group = Group { model: 7, layout: 7 };
pub const CHAINS: u64 = 4;
pub const CHAIN_KEYS: u64 = 8;

pub fn pick_prefix(world: &World) -> Vec<Key> {
    let first = world.random.below(CHAINS) * CHAIN_KEYS;
    (first..=first + world.random.below(CHAIN_KEYS)).map(numbered).collect()
}

pub async fn put(client: &Client) -> Result<(), Error> {
    let world = &client.world;
    let (hold, size_bytes) = (world.next_number(), world.pick_size());
    let values: Vec<_> = pick_prefix(world).into_iter().map(|key| (key, world.new_stamp())).collect();
    let putting = async {
        let reserved =
            client.call(Call::Reserve { hold, group: GROUP, size_bytes, values: values.clone() }).await?;
        let Reply::Reserved(placements) = reserved else { panic!("{reserved:?}") };
        world
            .trace
            .saw_if((1..values.len()).contains(&placements.len()), "a put that kept the start of its prefix");
        let clearings_before = Some(world.clearings.get());
        for (&(key, draft), _) in values.iter().zip(placements).filter(|(_, it)| *it == Placement::Drafted) {
            world.offers.borrow_mut().insert(draft, Offer { key, size_bytes, clearings_before });
            // Whatever fails, it publishes.
            let _ = client.write(draft, 0..size_bytes).await.inspect_err(|error| client.excuse(error));
        }
        client.call(Call::Publish { values: values.clone() }).await
    };
    let put = putting.await.map(drop);
    let abandoned =
        client.call(Call::Abandon { drafts: values.iter().map(|(_, draft)| *draft).collect() }).await;
    client.call(Call::Release { hold, keys: None }).await.and(abandoned).and(put)
}

/// Gives how many of the keys it has read, from the first on.
pub async fn get(client: &Client, keys: &[Key]) -> Result<usize, Error> {
    let world = &client.world;
    let before = (world.starts.get(), world.clearings.get(), world.cleared.get());
    let hold = world.next_number();
    let getting = async {
        let held =
            client.call(Call::Hold { hold, keys: keys.into(), lasting: world.random.one_in(2) }).await?;
        let Reply::Held(stats) = held else { panic!("{held:?}") };
        for (position, (key, stat)) in keys.iter().zip(&stats).enumerate() {
            match values::read(client, *key, *stat, before.2).await {
                Ok(_) => world.trace.saw(if client.is_follower { "a follower's hit" } else { "a hit" }),
                Err(Error::NoSuchKey) => {
                    let has_changed = (world.starts.get(), world.clearings.get()) != (before.0, before.2);
                    let may_be_lost = world.is_troubled.get() || world.starts.get() > 1;
                    let is_unheld = client.is_follower || client.has_lapsed();
                    assert!(has_changed || may_be_lost || is_unheld, "a value that is held has been evicted");
                    return Ok(position);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(stats.len())
    };
    let got = getting.await;
    client.call(Call::Release { hold, keys: None }).await.and(got)
}

pub async fn clear(client: &Client) -> Result<(), Error> {
    let world = &client.world;
    let number = world.clearings.replace(world.clearings.get() + 1) + 1;
    client.call(Call::Clear { model: GROUP.model }).await?;
    world.cleared.update(|last| last.max(number));
    Ok(())
}
