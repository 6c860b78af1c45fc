// Chooses each request's attention group: the one that has its prefix, or else the least busy. Every rank has
// a balancer, and as all see the same requests and ends, they choose alike without asking each other.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace expertly {

class Balancer {
 public:
  // Each group's cache has `pages`.
  Balancer(int groups, int pages);

  int place(int64_t request, std::span<const int> prompt, const std::string& salt);
  void remove(int64_t request);
  void remove_all();
  void forget_prefixes();

  bool busy() const { return !requests_.empty(); }
  int unfinished(int group) const { return groups_[group].unfinished; }

 private:
  struct Group {
    // The hashes of the prefixes that it was sent, each at its own value modulo the size. Newer ones push
    // older ones out, much as in the cache. A wrong guess costs only time.
    std::vector<uint64_t> prefixes;
    int64_t load = 0;
    int unfinished = 0;
    int64_t last_request = -1;

    uint64_t& slot(uint64_t prefix) { return prefixes[prefix % prefixes.size()]; }
  };
  struct Placed {
    int group;
    int64_t load;
  };

  std::vector<Group> groups_;
  std::unordered_map<int64_t, Placed> requests_;
};

}  // namespace expertly
