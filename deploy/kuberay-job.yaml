# A run on Kubernetes, with KubeRay 1.7. Build deploy/Dockerfile, put its name in below, then:
#   kubectl apply -f deploy/kuberay-job.yaml
# The claim keeps the run folder when the job and its pods are gone. `kubectl delete -f` would
# delete it too: use `kubectl delete rayjob qfleet`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qfleet-runs
spec:
  accessModes: [ReadWriteOnce] # only the head mounts it
  resources:
    requests: {storage: 200Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qfleet
spec:
  entrypoint: kuberay-head.sh train /runs/pong pong --steps 50M
  # In this mode a lost head fails the job at once. In the others it can end as a status check
  # that times out, which KubeRay never retries.
  submissionMode: SidecarMode
  backoffLimit: 3 # a lost head gets a new cluster, which resumes the run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # time to copy the result from the head
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a Secret with the cluster's name, and gives its token to every Ray container.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    # Shards listen on random ports, so a NetworkPolicy must allow all TCP between these pods.
    headGroupSpec:
      # Only actors reserve CPUs, so this leaves the head's cores to the learner and the shards.
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: qfleet-head}
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 150 # `qfleet stop` waits for up to 120
          securityContext: {fsGroup: 1000} # the image's user
          containers:
            - name: ray-head
              image: &image YOUR_REGISTRY/qfleet:YOUR_TAG
              lifecycle:
                preStop:
                  exec: {command: [kuberay-head.sh, stop]}
              resources:
                limits: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: qfleet-runs}
    workerGroupSpecs:
      - groupName: actors
        replicas: 1
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: 8, memory: 12Gi}
