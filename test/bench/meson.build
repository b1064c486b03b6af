fwd_bench = executable('fwd_bench',
  'core_probe.cpp', 'fabric_peer.cpp', 'main.cpp', 'net_ib.cpp', 'raw_rings.cpp', 'raw_verbs.cpp',
  'software_ports.cpp', 'timing.cpp', 'traffic.cpp', 'ud_endpoint.cpp',
  meson.project_source_root() / 'drivers/net/ib/simd.cpp',
  dependencies: [benchmark_dep, driver_test_support_dep, net_ib_dep, sim_control_dep, ipoib_dep,
                 dependency('libibverbs'), dependency('libmlx5')])
benchmark('fwd', fwd_bench, env: test_env, depends: test_needs, timeout: 600)

# Nothing about speed: every subject runs a few rounds, in which each packet is checked.
test('benchmarks_carry_every_packet', fwd_bench,
  args: ['--benchmark_min_time=0.001', '--benchmark_filter=-memory|cold|remote|two_cores'],
  env: test_env, depends: test_needs, suite: 'bench', is_parallel: false, timeout: 300)

executable('secondary_cost', 'secondary_cost.cpp',
  dependencies: [driver_test_support_dep, net_ib_dep, sim_control_dep])
