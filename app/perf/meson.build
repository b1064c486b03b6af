boost_dep = dependency('boost', version: '>=1.70', include_type: 'system')

# Apart from the rest, for the unit tests.
perf_core_dep = declare_dependency(
  link_with: static_library('perf_core',
    'generator.cpp', 'html.cpp', 'latency_histogram.cpp', 'load.cpp', 'measure.cpp',
    'progress.cpp', 'report.cpp', 'responder.cpp', 'sender.cpp', 'settings.cpp',
    dependencies: [app_common_dep, boost_dep], override_options: app_options),
  dependencies: app_common_dep)

ibpmd_perf = executable('ibpmd-perf',
  'main.cpp',
  'selftest/adapter.cpp', 'selftest/findings.cpp', 'selftest/manager.cpp', 'selftest/paths.cpp',
  'selftest/rates.cpp', 'selftest/selftest.cpp', 'selftest/setup.cpp', 'selftest/verbs.cpp',
  dependencies: [perf_core_dep, mad_dep, dependency('libibverbs'), dependency('libmlx5')],
  override_options: app_options, install: true, install_rpath: app_rpath)
