// Package kubernetes holds the example's manifests to Kubernetes' own types and admission checks. It is a
// module of its own, which keeps their dependencies out of ours.
package kubernetes

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	monitoringv1 "github.com/prometheus-operator/prometheus-operator/pkg/apis/monitoring/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"
	"sigs.k8s.io/kustomize/api/krusty"
	"sigs.k8s.io/kustomize/kyaml/filesys"
)

// build returns what `kubectl apply -k` would send, with the PodMonitor too. An unknown field fails the test.
func build(t *testing.T) (objects []runtime.Object) {
	folder := filesys.MakeFsInMemory()
	files, err := filepath.Glob("../../examples/kubernetes/*.yaml")
	require.NoError(t, err)
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		require.NoError(t, folder.WriteFile(filepath.Base(file), []byte(strings.Replace(string(text), "# - pod-monitor", "- pod-monitor", 1))))
	}
	require.NoError(t, folder.WriteFile("secret", []byte("only for this test\n")))
	built, err := krusty.MakeKustomizer(krusty.MakeDefaultOptions()).Run(folder, ".")
	require.NoError(t, err)

	scheme := runtime.NewScheme()
	kinds := runtime.NewSchemeBuilder(appsv1.AddToScheme, corev1.AddToScheme, networkingv1.AddToScheme, rbacv1.AddToScheme, monitoringv1.AddToScheme)
	require.NoError(t, kinds.AddToScheme(scheme))
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	for _, resource := range built.Resources() {
		object, _, err := decoder.Decode([]byte(resource.MustYaml()), nil, nil)
		require.NoError(t, err, resource.CurId())
		objects = append(objects, object)
	}
	return objects
}

func all[T runtime.Object](objects []runtime.Object) (found []T) {
	for _, object := range objects {
		if wanted, ok := object.(T); ok {
			found = append(found, wanted)
		}
	}
	return found
}

func TestEveryPodIsRestrictedAndHasWhatItNames(t *testing.T) {
	objects := build(t)
	evaluator, err := policy.NewEvaluator(policy.DefaultChecks(), nil)
	require.NoError(t, err)
	secret, model := all[*corev1.Secret](objects)[0], all[*corev1.ConfigMap](objects)[0]
	require.Len(t, all[*monitoringv1.PodMonitor](objects), 1)
	require.Len(t, all[*appsv1.Deployment](objects), 3)

	for _, deployment := range all[*appsv1.Deployment](objects) {
		pod := &deployment.Spec.Template
		container := &pod.Spec.Containers[0]
		assert.Subset(t, pod.Labels, deployment.Spec.Selector.MatchLabels)
		assert.Contains(t, container.Image, "registry.example.com/")
		assert.False(t, container.Resources.Limits.Memory().IsZero())
		for _, volume := range pod.Spec.Volumes {
			assert.True(t, volume.Secret == nil || volume.Secret.SecretName == secret.Name, volume.Name)
		}
		for _, mount := range container.VolumeMounts {
			assert.True(t, slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name }), mount.Name)
		}
		for _, env := range container.Env {
			if env.ValueFrom != nil && env.ValueFrom.ConfigMapKeyRef != nil {
				assert.Equal(t, model.Name, env.ValueFrom.ConfigMapKeyRef.Name)
				assert.Contains(t, model.Data, env.ValueFrom.ConfigMapKeyRef.Key)
			}
		}

		judge := func() policy.AggregateCheckResult {
			level := api.LevelVersion{Level: api.LevelRestricted, Version: api.LatestVersion()}
			return policy.AggregateCheckResults(evaluator.EvaluatePod(level, &pod.ObjectMeta, &pod.Spec))
		}
		result := judge()
		assert.True(t, result.Allowed, result.ForbiddenDetail())
		container.SecurityContext = nil
		assert.False(t, judge().Allowed, "the checks allow a container with no security context")
	}
}
