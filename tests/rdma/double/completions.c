// Completion queues, which break when they overrun, and their notifications.
//
// With FOREBAY_VERBS_DOUBLE_POLL_US, a poll of an empty queue waits about so long for a completion. To the program
// it is then as if its peers answered at once, so a count of its instructions has next to no polling in vain.

#include "double.h"

enum { POLL_STEP_US = 100 };

struct slot {
  struct ibv_wc completion;
  struct queue_pair *pair;
  uint64_t frees;
};

struct completion_queue {
  struct ibv_cq verbs;
  int poll_wait_us;
  struct slot *slots;
  int first;
  // Read without the lock, so that a thread that spins on an empty queue holds nobody up.
  _Atomic int len;
  bool has_overrun;
  bool is_armed;
};

// Serves one queue.
struct channel {
  struct ibv_comp_channel verbs;
  struct ibv_cq *queue;
};

static struct slot *slot_at(struct completion_queue *queue, int index) {
  return &queue->slots[(queue->first + index) % queue->verbs.cqe];
}

void complete(struct ibv_cq *verbs, struct queue_pair *pair, struct ibv_wc completion, uint64_t frees) {
  struct completion_queue *queue = (struct completion_queue *)verbs;
  if (queue->len == verbs->cqe) {
    queue->has_overrun = true;
  } else {
    *slot_at(queue, queue->len) = (struct slot){completion, pair, frees};
    queue->len++;
  }
  if (queue->is_armed) eventfd_write(verbs->channel->fd, 1);
  queue->is_armed = false;
}

void forget_completions(struct ibv_cq *verbs, struct queue_pair *pair) {
  struct completion_queue *queue = (struct completion_queue *)verbs;
  int kept = 0;
  for (int index = 0; index < queue->len; index++) {
    if (slot_at(queue, index)->pair != pair) *slot_at(queue, kept++) = *slot_at(queue, index);
  }
  queue->len = kept;
}

int poll_completions(struct ibv_cq *verbs, int room, struct ibv_wc *taken) {
  struct completion_queue *queue = (struct completion_queue *)verbs;
  for (int waited_us = 0; queue->len == 0; waited_us += POLL_STEP_US) {
    if (waited_us >= queue->poll_wait_us) return 0;
    usleep(POLL_STEP_US);
  }
  LOCKED;
  if (queue->has_overrun) return -1;
  int count = 0;
  for (; count < room && queue->len > 0; count++) {
    struct slot *slot = slot_at(queue, 0);
    taken[count] = slot->completion;
    if (slot->frees > slot->pair->freed) slot->pair->freed = slot->frees;
    queue->first = (queue->first + 1) % verbs->cqe;
    queue->len--;
  }
  return count;
}

int arm_completions(struct ibv_cq *verbs, int solicited_only) {
  LOCKED;
  if (!verbs->channel || solicited_only) return EINVAL;
  ((struct completion_queue *)verbs)->is_armed = true;
  return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *device, int entries, void *context,
                             struct ibv_comp_channel *channel, int vector) {
  firmware_commands(__func__, 1);
  LOCKED;
  if (entries < 1 || vector < 0 || vector >= COMPLETION_VECTORS) {
    errno = EINVAL;
    return NULL;
  }
  struct completion_queue *queue = allocate(sizeof *queue);
  queue->verbs.context = device;
  queue->verbs.cq_context = context;
  queue->verbs.channel = channel;
  queue->verbs.cqe = entries;
  const char *poll_wait_us = getenv("FOREBAY_VERBS_DOUBLE_POLL_US");
  queue->poll_wait_us = poll_wait_us ? atoi(poll_wait_us) : 0;
  queue->slots = allocate(entries * sizeof *queue->slots);
  if (channel) ((struct channel *)channel)->queue = &queue->verbs;
  count_resource(COMPLETION_QUEUES, 1);
  record("vectors", (char[]){'0' + vector, 0});
  return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs) {
  firmware_commands(__func__, 1);
  LOCKED;
  free(((struct completion_queue *)verbs)->slots);
  free(verbs);
  count_resource(COMPLETION_QUEUES, -1);
  return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *device) {
  int descriptor = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  if (descriptor < 0) return NULL;
  struct channel *channel = allocate(sizeof *channel);
  channel->verbs.context = device;
  channel->verbs.fd = descriptor;
  return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
  close(channel->fd);
  free(channel);
  return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **context) {
  eventfd_t count;
  if (eventfd_read(channel->fd, &count) != 0) return -1;
  *queue = ((struct channel *)channel)->queue;
  *context = (*queue)->cq_context;
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq *queue, unsigned count) {}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS: return "success";
    case IBV_WC_LOC_LEN_ERR: return "local length error";
    case IBV_WC_LOC_PROT_ERR: return "local protection error";
    case IBV_WC_WR_FLUSH_ERR: return "flushed";
    case IBV_WC_MW_BIND_ERR: return "memory window error";
    case IBV_WC_REM_INV_REQ_ERR: return "remote invalid request error";
    case IBV_WC_REM_ACCESS_ERR: return "remote access error";
    case IBV_WC_REM_OP_ERR: return "remote operation error";
    case IBV_WC_RETRY_EXC_ERR: return "transport retry counter exceeded";
    case IBV_WC_RNR_RETRY_EXC_ERR: return "RNR retry counter exceeded";
    default: return "unknown";
  }
}
