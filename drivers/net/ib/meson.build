# As system headers, because DPDK's are not clean C++20.
libdpdk = dependency('libdpdk', version: '>=22.11', include_type: 'system')
dpdk_dep = declare_dependency(dependencies: libdpdk, compile_args: '-DALLOW_EXPERIMENTAL_API')
driver_include = include_directories('.')

subdir('offload')

net_ib_dep = declare_dependency(include_directories: driver_include, dependencies: dpdk_dep)
install_headers('rte_pmd_ib.h')
