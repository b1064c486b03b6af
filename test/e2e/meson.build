frame_port = executable('frame-port', 'frame_port.c',
  c_args: '-D_GNU_SOURCE', dependencies: test_dpdk_dep)

# Debian's, which has pytest: a python3 earlier in PATH may belong to a virtual environment.
pytest_python = import('python').find_installation('/usr/bin/python3', modules: 'pytest',
  required: wanted)
if pytest_python.found()
  test('e2e', pytest_python,
    args: ['-B', '-m', 'pytest', meson.current_source_dir(),
           '--junitxml', meson.current_build_dir() / 'results.xml'],
    depends: frame_port, env: test_env, suite: 'e2e', is_parallel: false, timeout: 1800)
endif
