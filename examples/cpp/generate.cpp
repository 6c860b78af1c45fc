// Continues a prompt of token ids, and prints each new id as it comes.
#include <expertly/llm.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: generate CHECKPOINT_FOLDER TOKEN_ID...");
  std::vector<int> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  expertly::LLM llm(argv[1], {.max_sequences = 1, .cache_tokens = 4096});
  llm.submit(prompt, {.max_tokens = 16});
  while (llm.busy()) {
    for (const expertly::Generated& generated : llm.step()) {
      if (generated.finish == expertly::Finish::error) throw expertly::Error(generated.error);
      std::cout << generated.token << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
