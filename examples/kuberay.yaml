# A cluster for KubeRay 1.6 or later that adds GPU workers on demand. Replace the image and the storage class, then:
#   kubectl create secret generic ray-token --from-literal=auth_token="$RAY_AUTH_TOKEN"
#   kubectl apply -f kuberay.yaml
#   kubectl port-forward service/memory-head-svc 8265
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: memory-shared
spec:
  accessModes: [ReadWriteMany] # It must support flock across nodes, as NFSv4 and CephFS do.
  storageClassName: your-shared-storage
  resources:
    requests: {storage: 500Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: memory
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2}
  authOptions: {mode: token, secretName: ray-token} # This reaches the workers' init containers too.
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # The head runs the drivers and no jobs.
    template:
      spec:
        containers:
          - name: ray
            image: your-registry/lm-memory-orchestrator:0.3.0 # pip install -c constraints.txt .
            env: [{name: HF_HOME, value: /shared/huggingface}, {name: ORCHESTRATOR_CACHE, value: /shared/cache}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: [{name: shared, mountPath: /shared}]
        volumes: [{name: shared, persistentVolumeClaim: {claimName: memory-shared}}]
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: your-registry/lm-memory-orchestrator:0.3.0
              env: [{name: HF_HOME, value: /shared/huggingface}, {name: ORCHESTRATOR_CACHE, value: /shared/cache}]
              resources:
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes: [{name: shared, persistentVolumeClaim: {claimName: memory-shared}}]
