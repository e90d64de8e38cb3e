// The send queue: its entries start in order and complete in order. An entry is free again only once its
// completion, or a later one, has been polled.

#include "double.h"

static struct send_entry *entry_at(struct queue_pair *pair, uint64_t sequence) {
  return &pair->sends[sequence % pair->capacity.max_send_wr];
}

// Moves the entry's bytes between its local memory and `payload`. False if a local key does not allow it.
static bool move_local(struct queue_pair *pair, struct send_entry *entry, char *payload, bool is_read) {
  for (int index = 0; index < entry->work.num_sge; index++) {
    struct ibv_sge *part = &entry->parts[index];
    char *memory = translate(pair, part->lkey, part->addr, part->length, is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!memory) return false;
    dma_copy(is_read ? memory : payload, is_read ? payload : memory, part->length);
    payload += part->length;
  }
  return true;
}

static void finish(struct queue_pair *pair, struct send_entry *entry, enum ibv_wc_status status) {
  entry->is_done = true;
  entry->status = status;
  if (status != IBV_WC_SUCCESS) pair->is_halted = true;
}

static void send_request(struct queue_pair *pair, struct send_entry *entry) {
  const struct ibv_send_wr *work = &entry->work;
  bool is_read = work->opcode == IBV_WR_RDMA_READ;
  struct packet *request = new_packet(REQUEST, is_read ? 0 : entry->len_bytes);
  request->sequence = pair->started;
  request->opcode = work->opcode;
  request->len_bytes = entry->len_bytes;
  request->address = work->wr.rdma.remote_addr;
  request->key = work->opcode == IBV_WR_SEND_WITH_INV ? work->invalidate_rkey : work->wr.rdma.rkey;
  if (is_read) {
    pair->reads_outstanding++;
  } else if (work->send_flags & IBV_SEND_INLINE) {
    memcpy(request->payload, entry->inline_data, entry->len_bytes);
  } else if (!move_local(pair, entry, request->payload, false)) {
    free(request);
    finish(pair, entry, IBV_WC_LOC_PROT_ERR);
    return;
  }
  transmit(pair->id, request);
}

static void start_entries(struct queue_pair *pair) {
  for (; pair->started < pair->posted && !pair->is_halted; pair->started++) {
    struct send_entry *entry = entry_at(pair, pair->started);
    if (entry->work.send_flags & IBV_SEND_FENCE && pair->reads_outstanding > 0) return;
    if (entry->work.opcode == IBV_WR_BIND_MW) {
      finish(pair, entry, bind_window(pair, &entry->bind) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
    } else if (entry->work.opcode == IBV_WR_LOCAL_INV) {
      bool was_open = invalidate_window(pair, entry->work.invalidate_rkey);
      finish(pair, entry, was_open ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
    } else {
      send_request(pair, entry);
    }
  }
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    case IBV_WR_RDMA_WRITE: return IBV_WC_RDMA_WRITE;
    case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
    default: return IBV_WC_SEND;
  }
}

void advance_sends(struct queue_pair *pair) {
  if (pair->verbs.state == IBV_QPS_RTS) start_entries(pair);
  while (pair->completed < pair->posted) {
    struct send_entry *entry = entry_at(pair, pair->completed);
    bool is_flushed = pair->verbs.state == IBV_QPS_ERR;
    if (!is_flushed && !entry->is_done) return;
    pair->completed++;
    struct ibv_wc completion = {
        .wr_id = entry->work.wr_id,
        .status = is_flushed ? IBV_WC_WR_FLUSH_ERR : entry->status,
        .opcode = completion_opcode(entry->work.opcode),
    };
    bool has_failed = completion.status != IBV_WC_SUCCESS;
    if (has_failed || entry->work.send_flags & IBV_SEND_SIGNALED) {
      complete(pair->verbs.send_cq, pair, completion, pair->completed);
    }
    if (has_failed) fail_pair(pair);
  }
}

void handle_response(struct queue_pair *pair, const struct packet *response) {
  if (pair->verbs.state != IBV_QPS_RTS) return;
  struct send_entry *entry = entry_at(pair, response->sequence);
  enum ibv_wc_status status = response->status;
  if (entry->work.opcode == IBV_WR_RDMA_READ) {
    pair->reads_outstanding--;
    if (status == IBV_WC_SUCCESS && !move_local(pair, entry, (char *)response->payload, true)) {
      status = IBV_WC_LOC_PROT_ERR;
    }
  }
  finish(pair, entry, status);
  advance_sends(pair);
}

static bool is_supported(enum ibv_wr_opcode opcode) {
  return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_SEND ||
         opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV;
}

// Copies all that the caller may free once the request is posted. Gives an error's number.
static int enqueue(struct queue_pair *pair, const struct ibv_send_wr *work) {
  if (pair->verbs.state == IBV_QPS_INIT || !is_supported(work->opcode)) return EINVAL;
  if ((uint32_t)work->num_sge > pair->capacity.max_send_sge) return EINVAL;
  if (pair->posted - pair->freed == pair->capacity.max_send_wr) return ENOMEM;
  struct send_entry *entry = entry_at(pair, pair->posted);
  *entry = (struct send_entry){.work = *work};
  for (int index = 0; index < work->num_sge; index++) {
    struct ibv_sge part = work->sg_list[index];
    if (work->send_flags & IBV_SEND_INLINE) {
      if (part.length > pair->capacity.max_inline_data - entry->len_bytes) return ENOMEM;
      memcpy(entry->inline_data + entry->len_bytes, (void *)part.addr, part.length);
    }
    entry->parts[index] = part;
    entry->len_bytes += part.length;
  }
  if (work->opcode == IBV_WR_BIND_MW) {
    const struct ibv_mw_bind_info *range = &work->bind_mw.bind_info;
    entry->bind = (struct bind){work->bind_mw.rkey, range->mr->lkey, range->addr, range->length, range->mw_access_flags};
  }
  pair->posted++;
  return 0;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *work, struct ibv_send_wr **refused) {
  LOCKED;
  struct queue_pair *pair = (struct queue_pair *)verbs;
  int error = 0;
  for (; work && !error; work = work->next) {
    error = enqueue(pair, work);
    if (error) *refused = work;
  }
  advance_sends(pair);
  return error;
}
