add_library(fp8d_scaling STATIC scaling_state.cc snapshot.cc)
target_link_libraries(fp8d_scaling PUBLIC
  absl::cord absl::crc32c absl::flat_hash_set absl::node_hash_map absl::status_macros absl::statusor)

add_library(fp8d_core STATIC
  adapter.cc block_backward.cc block_forward.cc block_widths.cc cast_plan.cc experts.cc
  grouped_steps.cc linear.cc operands.cc producer.cc program.cc recipe.cc sample.cc source_plan.cc
  weight.cc)
target_link_libraries(fp8d_core PUBLIC fp8d_kernels fp8d_scaling absl::inlined_vector)
