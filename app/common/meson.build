app_include = include_directories('..')
app_common_needs = [cli_dep, net_ib_dep, threads_dep, dependency('jansson')]
# Most of the time to compile a file goes to DPDK's and the standard library's headers.
app_options = ['unity=on', 'unity_size=32']
app_common_dep = declare_dependency(
  link_with: static_library('app_common',
    'json.cpp', 'options.cpp', 'packet.cpp', 'port.cpp', 'program.cpp', 'workers.cpp',
    include_directories: app_include, dependencies: app_common_needs,
    override_options: app_options),
  include_directories: app_include, dependencies: app_common_needs)

# An installed program finds its libraries under any prefix. The system's own needs no help.
app_rpath = get_option('prefix') == '/usr' ? '' : get_option('prefix') / get_option('libdir')

install_man(files('../man/ibpmd-perf.1', '../man/ibpmd-shell.1', '../man/ibpmd-sim.1'))
