package nixl

// LoadLibrary lets the benchmarks and the tests on the real NIXL find it as the plugin does.
var LoadLibrary = loadLibrary

const QuietTime = quietTime
