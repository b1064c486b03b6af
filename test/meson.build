wanted = get_option('tests').disable_auto_if(meson.is_subproject())
gtest_dep = dependency('gtest', required: wanted)
gtest_main_dep = dependency('gtest_main', required: wanted)
benchmark_dep = dependency('benchmark', required: wanted)
if not (gtest_main_dep.found() and benchmark_dep.found())
  subdir_done()
endif

test_include = include_directories('.')
# Tests are not what is measured, and they build in half the time unoptimised.
test_options = ['optimization=0']
test_env = environment({
  'IBPMD_BUILD_DIR': meson.project_build_root(),
  # Public captures and topologies. Tests that read them skip when the folder is absent.
  'IBPMD_TEST_DATA': meson.project_source_root() / '..' / 'shared' / 'data',
  # The simulator's preload library comes before the sanitizer's runtime.
  'ASAN_OPTIONS': 'verify_asan_link_order=0',
  'UBSAN_OPTIONS': 'halt_on_error=1:print_stacktrace=1',
  # Freed memory in these caches counts as in use, and would look like a leak.
  'GLIBC_TUNABLES': 'glibc.malloc.tcache_count=0',
})

# What a test that brings a subnet up loads or runs, beside what it links.
test_needs = [sim_targets, net_ib_lib]

subdir('support')
subdir('base')
subdir('ib')
subdir('cli')
subdir('mad')
subdir('ipoib')
subdir('sim')
subdir('driver')
subdir('ethdev')
subdir('recovery')
subdir('hosts')
subdir('guest')
subdir('app')
subdir('bench')
subdir('e2e')
