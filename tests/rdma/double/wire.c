// The sockets, the thread that plays the NIC, and the loss of packets.
//
// Nothing is sent twice. A packet that a real port would lose waits at the receiver, which tries it again
// and in the end tells the sender that its retries are used up. So a slow machine causes no time-out.

#include "double.h"

#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <time.h>

enum {
  RETRY_INTERVAL_MS = 10,
  // How long a sender goes on while it gets no answer, and while its peer has no receive posted.
  RETRIES_MS = 500,
  RNR_RETRIES_MS = 4000,
  READ_BYTES = 64 << 10,
};

struct identifier *identifiers;
static int epoll = -1;
// Ends the thread's wait, so that it starts to retry.
static int wake;

static uint64_t now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000ull + now.tv_nsec / 1000000;
}

struct packet *new_packet(enum packet_kind kind, uint32_t payload_bytes) {
  struct packet *packet = allocate(sizeof *packet + payload_bytes);
  packet->kind = kind;
  packet->payload_bytes = payload_bytes;
  return packet;
}

static size_t packet_bytes(const struct packet *packet) {
  return sizeof *packet + packet->payload_bytes;
}

static void push(struct packet_queue *queue, struct packet *packet) {
  packet->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = packet;
  queue->last = packet;
}

static void drop_first(struct packet_queue *queue) {
  struct packet *first = queue->first;
  queue->first = first->next;
  free(first);
}

static void set_watch(int operation, int descriptor, uint32_t events) {
  struct epoll_event watch = {.events = events, .data.fd = descriptor};
  if (epoll_ctl(epoll, operation, descriptor, &watch) != 0) die("watch a descriptor");
}

static void send_outgoing(struct identifier *id) {
  while (id->outgoing.first) {
    struct packet *packet = id->outgoing.first;
    size_t left = packet_bytes(packet) - id->sent_bytes;
    ssize_t sent = send(id->socket, (char *)packet + id->sent_bytes, left, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno == EAGAIN) break;
    // After any other error, reading finds that the peer has closed.
    id->sent_bytes += sent < 0 ? left : (size_t)sent;
    if (id->sent_bytes < packet_bytes(packet)) continue;
    drop_first(&id->outgoing);
    id->sent_bytes = 0;
  }
  bool awaits_room = id->outgoing.first && !id->peer_has_closed;
  if (awaits_room != id->awaits_room) set_watch(EPOLL_CTL_MOD, id->socket, EPOLLIN | (awaits_room ? EPOLLOUT : 0));
  id->awaits_room = awaits_room;
}

void transmit(struct identifier *id, struct packet *packet) {
  push(&id->outgoing, packet);
  send_outgoing(id);
  if (id->peer_has_closed) eventfd_write(wake, 1);
}

// Whether the loss has lasted so long that the sender gives up.
static bool has_lasted(struct identifier *id, uint64_t limit_ms) {
  if (!id->lost_since_ms) {
    id->lost_since_ms = now_ms();
    eventfd_write(wake, 1);
  }
  return now_ms() - id->lost_since_ms >= limit_ms;
}

// These two give false if the packet has to wait.
static bool try_request(struct identifier *id, const struct packet *request, bool is_cut) {
  struct queue_pair *pair = pair_of(id);
  if (id->peer_has_failed) return true;
  // The program has yet to take the event that makes it ready.
  if (pair && pair->verbs.state == IBV_QPS_INIT) return false;
  if (is_cut || !pair || pair->verbs.state == IBV_QPS_ERR || request->len_bytes > id->deliverable_bytes) {
    if (!has_lasted(id, RETRIES_MS)) return false;
    refuse_request(id, request, IBV_WC_RETRY_EXC_ERR);
  } else if (lacks_receive(pair, request)) {
    if (!has_lasted(id, RNR_RETRIES_MS)) return false;
    refuse_request(id, request, IBV_WC_RNR_RETRY_EXC_ERR);
  } else {
    handle_request(pair, request);
  }
  return true;
}

static bool try_packet(struct identifier *id, const struct packet *packet) {
  bool is_new = packet->kind == CONNECT_REQUEST;
  struct ibv_context *ours = is_new ? device_at(packet->destination.sin_addr) : id->verbs.verbs;
  struct ibv_context *theirs = is_new ? device_at(packet->source.sin_addr) : id->peer_device;
  bool is_cut = ours && (port_is_cut(ours) || (theirs != ours && port_is_cut(theirs)));
  if (packet->kind == REQUEST) return try_request(id, packet, is_cut);
  if (!is_cut || packet->kind == UNREACHABLE) {
    handle_management(id, packet);
    return true;
  }
  // The connection manager's other messages get through once the link is back.
  if (!has_lasted(id, RETRIES_MS) || !is_new) return false;
  transmit(id, new_packet(UNREACHABLE, 0));
  return true;
}

void deliver(struct identifier *id) {
  while (id->incoming.first && try_packet(id, id->incoming.first)) {
    drop_first(&id->incoming);
    id->lost_since_ms = 0;
  }
}

static void take_whole_packets(struct identifier *id) {
  size_t at = 0;
  struct packet header;
  while (id->input_bytes - at >= sizeof header) {
    memcpy(&header, id->input + at, sizeof header);
    if (id->input_bytes - at < packet_bytes(&header)) break;
    struct packet *packet = new_packet(header.kind, header.payload_bytes);
    memcpy(packet, id->input + at, packet_bytes(&header));
    at += packet_bytes(packet);
    if (packet->kind == RESPONSE) {
      // It does not wait behind a request that cannot be served yet.
      if (pair_of(id)) handle_response(pair_of(id), packet);
      free(packet);
    } else {
      push(&id->incoming, packet);
      deliver(id);
    }
  }
  id->input_bytes -= at;
  if (at > 0) memmove(id->input, id->input + at, id->input_bytes);
}

static void read_socket(struct identifier *id) {
  if (id->input_capacity - id->input_bytes < READ_BYTES) {
    id->input_capacity = 2 * id->input_capacity + READ_BYTES;
    id->input = realloc(id->input, id->input_capacity);
    if (!id->input) die("allocate memory");
  }
  ssize_t got = recv(id->socket, id->input + id->input_bytes, id->input_capacity - id->input_bytes, MSG_DONTWAIT);
  if (got > 0) {
    id->input_bytes += got;
    take_whole_packets(id);
  } else if (got == 0 || errno != EAGAIN) {
    // The kernel disconnects for a process that has died, or has destroyed its identifier.
    set_watch(EPOLL_CTL_DEL, id->socket, 0);
    id->peer_has_closed = true;
    id->awaits_room = false;
    push(&id->incoming, new_packet(DISCONNECT, 0));
    deliver(id);
  }
}

static void serve_socket(int socket) {
  struct identifier *id = identifiers;
  while (id && id->socket != socket) id = id->next;
  // It may have been closed since the wait, and its number used again.
  if (!id || !id->is_watched || id->peer_has_closed) return;
  if (id->state == LISTENING) {
    int accepted = accept4(socket, NULL, NULL, SOCK_CLOEXEC);
    if (accepted >= 0) take_connection(id, accepted);
  } else {
    send_outgoing(id);
    read_socket(id);
  }
}

// Fails the requests that a peer which has closed will never answer. True while some wait for that.
static bool time_out_requests(struct identifier *id) {
  struct queue_pair *pair = pair_of(id);
  if (!id->peer_has_closed || !pair || pair->verbs.state != IBV_QPS_RTS) return false;
  if (pair->completed == pair->started) return false;
  if (!id->unanswered_since_ms) id->unanswered_since_ms = now_ms();
  if (now_ms() - id->unanswered_since_ms < RETRIES_MS) return true;
  handle_response(pair, &(struct packet){.sequence = pair->completed, .status = IBV_WC_RETRY_EXC_ERR});
  return false;
}

// True if something has to be tried again later.
static bool retry(void) {
  bool is_waiting = false;
  for (struct identifier *id = identifiers; id; id = id->next) {
    deliver(id);
    is_waiting |= time_out_requests(id) || id->lost_since_ms;
    // A request that never reached the program has no owner to destroy it.
    if (id->listener && id->state == IDLE && id->peer_has_closed && !id->incoming.first) {
      destroy_identifier(id);
      return true;
    }
  }
  return is_waiting;
}

static void *play_nic(void *unused) {
  // The thread that started this one may be a reactor, which is pinned to a core and spins there.
  cpu_set_t every_core;
  memset(&every_core, 0xff, sizeof every_core);
  sched_setaffinity(0, sizeof every_core, &every_core);
  pthread_setname_np(pthread_self(), "verbs-double");
  for (bool is_waiting = false;;) {
    struct epoll_event ready[16];
    int count = epoll_wait(epoll, ready, 16, is_waiting ? RETRY_INTERVAL_MS : -1);
    LOCKED;
    for (int index = 0; index < count; index++) {
      if (ready[index].data.fd == wake) {
        eventfd_read(wake, &(eventfd_t){0});
      } else {
        serve_socket(ready[index].data.fd);
      }
    }
    is_waiting = retry();
  }
  return NULL;
}

static void start_thread(void) {
  epoll = epoll_create1(EPOLL_CLOEXEC);
  wake = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  set_watch(EPOLL_CTL_ADD, wake, EPOLLIN);
  // The program's signals are not for this thread.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  errno = pthread_create(&thread, NULL, play_nic, NULL);
  if (errno) die("start a thread");
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void watch_socket(struct identifier *id) {
  if (epoll < 0) start_thread();
  set_watch(EPOLL_CTL_ADD, id->socket, EPOLLIN);
  id->is_watched = true;
}

void close_socket(struct identifier *id) {
  if (id->socket < 0) return;
  if (id->is_watched && !id->peer_has_closed) set_watch(EPOLL_CTL_DEL, id->socket, 0);
  // A child that is between fork and exec has the socket too.
  shutdown(id->socket, SHUT_RDWR);
  close(id->socket);
  while (id->outgoing.first) drop_first(&id->outgoing);
  while (id->incoming.first) drop_first(&id->incoming);
  free(id->input);
}
