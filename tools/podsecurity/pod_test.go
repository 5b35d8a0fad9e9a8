// Package podsecurity holds the example pod to Kubernetes' own admission checks. It is a module of its
// own, which keeps their dependencies out of ours.
package podsecurity

import (
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"
	"sigs.k8s.io/yaml"
)

func TestTheExamplePodIsRestricted(t *testing.T) {
	manifest, err := os.ReadFile("../../examples/kubernetes/pod.yaml")
	if err != nil {
		t.Fatal(err)
	}
	documents := strings.Split(string(manifest), "\n---\n")
	var pod corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(documents[len(documents)-1]), &pod); err != nil {
		t.Fatal(err)
	}
	evaluator, err := policy.NewEvaluator(policy.DefaultChecks(), nil)
	if err != nil {
		t.Fatal(err)
	}
	judge := func() policy.AggregateCheckResult {
		level := api.LevelVersion{Level: api.LevelRestricted, Version: api.LatestVersion()}
		return policy.AggregateCheckResults(evaluator.EvaluatePod(level, &pod.ObjectMeta, &pod.Spec))
	}
	if result := judge(); !result.Allowed {
		t.Fatal(result.ForbiddenDetail())
	}
	if pod.Spec.InitContainers[0].SecurityContext = nil; judge().Allowed {
		t.Fatal("the checks allow a sidecar with no security context")
	}
}
