// The files and the cache of forebay.h, in the blank volume `v` of the tenant `t`. The argument is a folder with the
// file `a`, which holds "alpha".
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include <forebay.h>

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, forebay_last_error()), std::exit(1)
#define REFUSED(call, number, words) EXPECT((call) == -number && std::strstr(forebay_last_error(), words))

static void use_files(forebay_client* client, const char* folder) {
  forebay_files* files;
  const forebay_file* list;
  size_t count;
  REFUSED(forebay_files_open(client, "v", "m", &files, &list, &count), ENOENT, "no file or folder");
  EXPECT(forebay_files_put(client, "v", folder, "old", 0) == 0);
  EXPECT(forebay_files_rename(client, "v", "old", "m") == 0);
  EXPECT(forebay_file_write(client, "v", "m/b", "beta", 4, 0) == 0);
  REFUSED(forebay_file_write(client, "v", "../b", "beta", 4, 0), EINVAL, "../b");
  std::vector<char> large(1 << 20);
  REFUSED(forebay_file_write(client, "v", "large", large.data(), large.size(), 0), ENOSPC, "no room");

  EXPECT(forebay_files_open(client, "v", "m", &files, &list, &count) == 0);
  EXPECT(count == 2 && list[0].name == std::string("m/a") && list[1].size_bytes == 4 && list[1].key.len == 16);
  EXPECT(forebay_files_remove(client, "v", "m") == 0);
  char text[5] = {};
  EXPECT(forebay_file_read(client, "v", &list[0], 1, text, 4) == 0 && text == std::string("lpha"));
  EXPECT(forebay_file_read(client, "v", &list[0], 2, text, 4) < 0);
  forebay_file stale = list[0];
  stale.name = "m/a";
  forebay_files_close(files);
  EXPECT(forebay_file_read(client, "v", &stale, 0, text, 4) == -ENOENT);
  EXPECT(forebay_files_open(client, "v", nullptr, &files, &list, &count) == 0 && count == 0);
  forebay_files_close(files);
}

static void use_cache(forebay_client* client) {
  constexpr size_t BYTES = 300000;
  forebay_cache* cache;
  REFUSED(forebay_cache_open(client, "v", "model", "", BYTES, 0, &cache), EEXIST, "holds files");
  EXPECT(forebay_cache_open(client, "v", "model", "", BYTES, FOREBAY_ERASE_VOLUME, &cache) == 0);
  std::vector<std::string> memory;
  forebay_key keys[5];
  void* blocks[5];
  for (char number = 0; number < 5; number++) memory.emplace_back(BYTES, number);
  for (int i = 0; i < 5; i++) {
    EXPECT(forebay_cache_key(cache, &i, sizeof i, &keys[i]) == 0);
    blocks[i] = memory[i].data();
  }
  size_t found;
  EXPECT(forebay_cache_put(cache, keys, blocks, 4) == 0);
  EXPECT(forebay_cache_lookup(cache, keys, 5, &found) == 0 && found == 3);
  EXPECT(forebay_cache_get(cache, keys + 1, blocks + 4, 1) == 0 && memory[4] == memory[1]);
  EXPECT(forebay_cache_get(cache, keys + 2, blocks, 2) == -ENOENT);
  EXPECT(forebay_cache_pin(cache, keys + 2, 1) == 0 && forebay_cache_put(cache, keys + 3, blocks + 3, 2) == 0);
  EXPECT(forebay_cache_lookup(cache, keys + 2, 3, &found) == 0 && found == 3);
  EXPECT(forebay_cache_unpin(cache, keys + 2, 1) == 0 && forebay_cache_unpin(cache, keys + 2, 1) < 0);
  EXPECT(forebay_cache_clear(cache) == 0);
  EXPECT(forebay_cache_lookup(cache, keys + 2, 3, &found) == 0 && found == 0);
  forebay_cache_close(cache);
}

int main(int, char** arguments) {
  forebay_options options = FOREBAY_OPTIONS_INIT;
  options.gpu = FOREBAY_CPU_LANES;
  forebay_client* client;
  EXPECT(forebay_attach(nullptr, "t", &options, &client) == 0);
  use_files(client, arguments[1]);
  use_cache(client);
  forebay_detach(client);
}
