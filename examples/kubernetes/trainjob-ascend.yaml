# MWPO on two nodes of eight Ascend 910B, under Kubeflow Trainer 2. After a failure, all pods start again and resume.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: nemo-mwpo-ascend
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 900 # After SIGTERM, the job finishes its step and saves.
                  containers:
                    - name: node
                      image: registry.example.com/nemo-mwpo:ascend # from docker/ascend.Dockerfile
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shm, mountPath: /dev/shm}
                        - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
                  volumes:
                    - name: shared # All pods must be able to write to it: ReadWriteMany.
                      persistentVolumeClaim: {claimName: shared}
                    - name: shm # A container's own /dev/shm has only 64 MB.
                      emptyDir: {medium: Memory}
                    - name: driver
                      hostPath: {path: /usr/local/Ascend/driver}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: mwpo-8b
spec:
  runtimeRef: {name: nemo-mwpo-ascend, kind: TrainingRuntime}
  trainer:
    numNodes: 2
    numProcPerNode: 8 # Trainer does not count NPUs by itself.
    resourcesPerNode:
      limits: {huawei.com/Ascend910: 8}
    command: # CANN's variables come first. With exec, SIGTERM reaches the job and not the shell.
      - bash
      - -c
      - source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec "$0" "$@"
      - nemo-mwpo
      - train
    args:
      - backend=ascend
      - method=mwpo
      - model.name=/shared/Llama-3-8B
      - data.train=/shared/pairs.jsonl
      - data.validation_size=1000
      - data.max_length=2048
      - output_dir=/shared/mwpo-8b
      - cache_dir=/shared/cache
    env:
      - {name: HF_HUB_OFFLINE, value: "1"}
