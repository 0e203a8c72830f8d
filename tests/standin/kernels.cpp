#include "kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace standin {
namespace {

template <class T>
T load(const void* base, size_t offset = 0, size_t index = 0) {
  T value;
  std::memcpy(static_cast<void*>(&value), static_cast<const std::byte*>(base) + offset + index * sizeof(T), sizeof(T));
  return value;
}

bool mentions(const Kernel& kernel, std::string_view part) {
  return kernel.mangled_name.find(part) != std::string_view::npos;
}

// The size of the type whose mangled name starts `name`, or 0.
size_t mangled_type_bytes(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, size_t>, 12> kSizes{{
      {"a", 1},
      {"b", 1},
      {"h", 1},
      {"s", 2},
      {"f", 4},
      {"i", 4},
      {"d", 8},
      {"l", 8},
      {"N3c104Half", 2},
      {"N3c108BFloat16", 2},
      {"N3c107complexIf", 8},
      {"N3c107complexId", 16},
  }};
  const auto known = std::ranges::find_if(kSizes, [name](const auto& entry) { return name.starts_with(entry.first); });
  return known == kSizes.end() ? 0 : known->second;
}

// Offsets in at::native::TensorListMetadata<2>, whose dimensions run.py reads from the headers of the torch in use.
struct ForeachTable {
  ForeachTable() {
    const size_t tensors = setting("STANDIN_FOREACH_TENSORS");
    targets = tensors * sizeof(void*);
    lengths = 2 * targets;
    tensor_of_block = lengths + tensors * sizeof(int64_t);
    has_short_indices = tensors > UINT8_MAX;
    chunk_of_block = tensor_of_block + setting("STANDIN_FOREACH_BLOCKS") * (has_short_indices ? 2 : 1);
  }

  static size_t setting(const char* name) {
    const char* text = std::getenv(name);
    return text == nullptr ? 0 : std::strtoul(text, nullptr, 10);
  }

  size_t targets;  // the sources come first
  size_t lengths;
  size_t tensor_of_block;
  size_t chunk_of_block;
  bool has_short_indices;
};

std::optional<Step> foreach_copy(const Kernel& kernel, const AddressSpace& memory) {
  constexpr std::string_view kFunctor = "UnaryOpFunctorI";
  constexpr size_t kChunkElements = 65536;
  static const ForeachTable layout;
  const size_t functor = kernel.mangled_name.find(kFunctor);
  if (functor == std::string_view::npos || layout.targets == 0) return std::nullopt;
  const size_t element = mangled_type_bytes(kernel.mangled_name.substr(functor + kFunctor.size()));
  if (element == 0) return std::nullopt;

  struct Chunk {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };
  std::vector<Chunk> chunks(kernel.grid.x);
  const void* table = kernel.arguments[0];
  for (size_t block = 0; block < chunks.size(); ++block) {
    const size_t tensor = layout.has_short_indices ? load<uint16_t>(table, layout.tensor_of_block, block)
                                                   : load<uint8_t>(table, layout.tensor_of_block, block);
    const size_t skipped = load<uint32_t>(table, layout.chunk_of_block, block) * kChunkElements;
    const size_t count = std::min(kChunkElements, load<size_t>(table, layout.lengths, tensor) - skipped);
    chunks[block] = {memory.bytes_at(load<void*>(table, layout.targets, tensor)) + skipped * element,
                     memory.bytes_at(load<void*>(table, 0, tensor)) + skipped * element, count * element};
  }
  return [chunks = std::move(chunks)] {
    for (const Chunk& chunk : chunks) std::memmove(chunk.to, chunk.from, chunk.bytes);
  };
}

// Its tables are in device memory, and arrive by an earlier copy on the same stream.
Step split_copy(const Kernel& kernel, const AddressSpace& memory) {
  const auto table = [&](int argument) { return memory.bytes_at(load<void*>(kernel.arguments[argument])); };
  return [&memory, targets = table(0), sources = table(1), row_bytes = table(2), split_of_block = table(3),
          last_block = kernel.grid.x - 1, pitch = load<size_t>(kernel.arguments[5]),
          rows = load<size_t>(kernel.arguments[6])] {
    const size_t splits = load<size_t>(split_of_block, 0, last_block) + 1;
    for (size_t split = 0; split < splits; ++split) {
      std::byte* to = memory.bytes_at(load<void*>(targets, 0, split));
      const std::byte* from = memory.bytes_at(load<void*>(sources, 0, split));
      const auto bytes = load<size_t>(row_bytes, 0, split);
      for (size_t row = 0; row < rows; ++row) std::memmove(to + row * bytes, from + row * pitch, bytes);
    }
  };
}

uint16_t round_to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t ties_to_even = (bits >> 16U) & 1U;
  return static_cast<uint16_t>((bits + 0x7fffU + ties_to_even) >> 16U);
}

Step cast_to_bfloat16(const Kernel& kernel, const AddressSpace& memory) {
  const auto operand = [&](size_t index) { return memory.bytes_at(load<void*>(kernel.arguments[2], 0, index)); };
  return [count = load<uint32_t>(kernel.arguments[0]), to = operand(0), from = operand(1)] {
    for (size_t index = 0; index < count; ++index) {
      const uint16_t rounded = round_to_bfloat16(load<float>(from, 0, index));
      std::memcpy(to + index * sizeof(rounded), &rounded, sizeof(rounded));
    }
  };
}

// torch.cuda._sleep, on a device of 1 GHz. The time counts from the launch.
Step spin(const Kernel& kernel) {
  auto stall = std::make_shared<Stall>();
  stall->ends = Clock::now() + std::chrono::nanoseconds(load<int64_t>(kernel.arguments[0]));
  return stall;
}

}  // namespace

std::optional<Step> emulate(const Kernel& kernel, const AddressSpace& memory) {
  if (mentions(kernel, "multi_tensor_apply_kernel") && mentions(kernel, "4CopyI")) return foreach_copy(kernel, memory);
  if (mentions(kernel, "split_with_sizes_copy_out_contiguous_no_cast_kernel")) return split_copy(kernel, memory);
  if (mentions(kernel, "vectorized_elementwise_kernel") && mentions(kernel, "bfloat16_copy_kernel_cuda")) {
    return cast_to_bfloat16(kernel, memory);
  }
  if (mentions(kernel, "spin_kernel")) return spin(kernel);
  return std::nullopt;
}

}  // namespace standin
