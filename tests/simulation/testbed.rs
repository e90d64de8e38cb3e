//! One history as its scenario drives it, from outside every reactor.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use forebay_block::Device;
use forebay_cipher::Gcm;
use forebay_doubles::net::Route;
use forebay_fabrics::AnaState;
use forebay_reactor::Simulation;
use uuid::Uuid;

use crate::load::Client;
use crate::plan::{Cipher, HONEST, NODE, SERVICE, ms};
use crate::service::Service;
use crate::stamps::{BLOCK, soil_pool};
use crate::storage::sound;
use crate::world::{World, key};

/// The virtual time in which everything must finish once no fault stands in its way.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Testbed {
    pub simulation: Simulation,
    pub world: Rc<World>,
    pub clients: Vec<Rc<Client>>,
    service: RefCell<Rc<Service>>,
    /// For each client, whether its rings are between two attachments.
    severed: [Rc<Cell<bool>>; HONEST],
}

impl Testbed {
    pub fn new(seed: u64, idle_poll: Duration) -> Self {
        soil_pool();
        let simulation = Simulation::repeatable(seed);
        let world = Rc::new(World::new(seed, simulation.add_service_polling(1, idle_poll).remove(0)));
        for (index, plan) in world.plan.borrow().volumes.iter().copied().enumerate() {
            world.trace.log(format!("volume {index}: {plan:?}"));
            let reactor = world.reactor.clone();
            let extent = world.storage.extent(index, plan.back_end);
            if plan.cipher == Cipher::Gcm {
                let uuid = Uuid::from_u128(index as u128);
                let size = Some(plan.blocks * BLOCK);
                let format = async move { Gcm::format(&reactor, &extent, &key(index), uuid, size).await };
                simulation.block_on(&world.reactor, format).unwrap();
            }
        }
        world.storage.start_node(&simulation, &world.net, &world.random);
        simulation.run_for(ms(1));
        let service = Service::start(&simulation, &world, false);
        let clients = (0..HONEST).map(|tenant| Client::new(&world, tenant, &service)).collect();
        let this = Self { simulation, world, clients, service: service.into(), severed: Default::default() };
        this.mend();
        this.wait_until("the service has started", || this.service().is_settled());
        this
    }

    pub fn service(&self) -> Rc<Service> {
        self.service.borrow().clone()
    }

    pub fn wait_until(&self, what: &str, is_so: impl Fn() -> bool) {
        let start = self.world.reactor.now();
        while !is_so() {
            let waited = self.world.reactor.now() - start;
            assert!(waited < PATIENCE, "waited in vain until {what}");
            self.simulation.run_for(ms(1).max(waited / 8));
        }
    }

    pub fn wait_for_commands(&self) {
        self.wait_until("every command has completed", || self.clients.iter().all(|client| client.is_idle()));
    }

    /// Ends a tenant's attachment, and resumes its rings once that has drained.
    pub fn sever(&self, tenant: usize) {
        let ring = self.clients[tenant].ring.clone();
        let severed = self.severed[tenant].clone();
        if severed.replace(true) {
            return;
        }
        // On the service's reactor, so that a crash ends it.
        let service = self.service();
        self.service().reactors[0].spawn(async move {
            assert!(ring.sever().await.is_resumable(), "sound rings were ended for good");
            ring.resume(&service);
            severed.set(false);
        });
    }

    /// Kills the service, does `meanwhile`, and starts it again.
    pub fn restart(&self, meanwhile: impl FnOnce()) {
        let world = &self.world;
        let old = self.service();
        old.inspect_all(false);
        world.upset(0..HONEST);
        self.simulation.crash(&old.reactors[0]);
        meanwhile();
        // A real disk of the service's own loses its cache unseen only when the machine stops.
        if world.storage.local.loss_count() != old.local_losses {
            world.archive.reboot();
        }
        world.oracle.borrow_mut().accounts.iter_mut().for_each(|account| account.note_crash());
        let service = Service::start(&self.simulation, world, true);
        for (client, severed) in self.clients.iter().zip(&self.severed) {
            client.ring.resume(&service);
            severed.set(false);
        }
        self.service.replace(service);
    }

    /// Ends every fault that lasts.
    pub fn mend(&self) {
        let World { storage, net, random, plan, .. } = &*self.world;
        SERVICE.into_iter().chain(NODE).for_each(|address| net.set_route(address, Route::Open));
        [&storage.local, &storage.remote].iter().for_each(|disk| disk.set_faults(sound()));
        storage.start_node(&self.simulation, net, random);
        storage.set_ana_states([AnaState::OPTIMIZED; 2]);
        plan.borrow_mut().tenants.iter_mut().for_each(|tenant| tenant.lists_host = true);
        self.service().apply();
    }

    /// Mends all, waits until the service holds nothing of what went before, and audits every volume.
    pub fn calm(&self) {
        let service = self.service();
        let world = &self.world;
        world.trace.log("calm".into());
        self.mend();
        self.wait_for_commands();
        self.wait_until("every change is through and every path is up", || {
            service.is_settled() && !self.severed.iter().any(|severed| severed.get())
        });
        self.wait_until("the service has let go of the connections that ended", || {
            service.target.report().connections
                == self.clients.iter().map(|it| it.host.connections()).sum::<usize>()
        });
        world.oracle.borrow_mut().accounts.iter_mut().for_each(|account| account.model.end_all());
        self.clients.iter().for_each(Client::audit);
        self.wait_for_commands();
        service.inspect_all(true);
        world.trace.saw_if(world.net.short_reads() > 0, "a short read");
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.trace.print();
        }
    }
}
