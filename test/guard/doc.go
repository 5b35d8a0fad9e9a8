// Package guard holds the tests that are about the repository as a whole: who may import whom,
// and that the manual's links lead somewhere.
package guard
