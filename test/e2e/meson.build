frame_port = executable('frame-port', 'frame_port.c',
  c_args: '-D_GNU_SOURCE', dependencies: dpdk_dep)

echo_queue = executable('echo-queue', 'echo_queue.c',
  c_args: '-D_GNU_SOURCE', dependencies: dpdk_dep)

# Debian's, which has pytest: a python3 earlier in PATH may belong to a virtual environment.
test('e2e', find_program('/usr/bin/python3'),
  args: ['-B', '-m', 'pytest', meson.current_source_dir(),
         '--junitxml=' + meson.current_build_dir() / 'results.xml'],
  depends: [echo_queue, frame_port, guest_plug, ibpmd_perf, ibpmd_shell, test_needs], env: test_env,
  suite: 'e2e', is_parallel: false, verbose: true, timeout: 3600)

test('kernel', find_program('/usr/bin/python3'),
  args: ['-B', '-m', 'pytest', meson.current_source_dir() / 'kernel',
         '--junitxml=' + meson.current_build_dir() / 'kernel-results.xml'],
  depends: [frame_port, guest_programs, ibpmd_perf, ibpmd_shell, test_needs], env: test_env,
  suite: 'kernel', is_parallel: false, verbose: true, timeout: 3600)
