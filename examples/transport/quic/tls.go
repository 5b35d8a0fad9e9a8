package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"sync"
)

// anonymousTLS is there because QUIC cannot do without TLS. It proves nothing: package stream authenticates the peer,
// and encrypts under that proof.
var anonymousTLS = sync.OnceValue(func() *tls.Config {
	public, private, _ := ed25519.GenerateKey(nil) // neither call fails with these arguments
	certificate, _ := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	return &tls.Config{
		Certificates:       []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		InsecureSkipVerify: true, NextProtos: []string{"kvhaul"},
	}
})
